"""A tolerance in other terms than one relative error."""

from typing import Annotated, Self

from pydantic import BeforeValidator, Field, FiniteFloat, model_validator

from triton_builder.core.errors import suggest
from triton_builder.core.fields import Section
from triton_builder.spec.values import Count, Function, Tolerance

EVERY_OUTPUT = "*"


class Criteria(Section):
    """What an output must meet. Each key that is given must hold."""

    error: Tolerance | None = Field(None, description="Largest relative error.")
    norm_error: Tolerance | None = Field(
        None, description="Largest norm of the difference over the norm of the output; a few elements may be far off."
    )
    divergence: Annotated[FiniteFloat, Field(gt=0)] | None = Field(
        None, description="For logits: the largest mean KL divergence, in nats, from the reference's distribution."
    )
    cosine: Tolerance | None = Field(None, description="Least cosine similarity of any vector along the last axis.")
    top_k: Count | None = Field(None, description="The reference's best class must be among the artifact's k best.")
    agreement: Annotated[FiniteFloat, Field(gt=0, le=1)] = Field(
        0.97, description="The share of rows that top_k holds for."
    )
    function: Function | None = Field(
        None, description="Takes the reference's and the artifact's array; gives an error."
    )
    at_most: Annotated[FiniteFloat, Field(ge=0)] | None = Field(None, description="The largest error of the function.")

    @model_validator(mode="before")
    @classmethod
    def _has_known_keys(cls, given: object) -> object:
        for key in sorted(given.keys() - cls.model_fields.keys(), key=str) if isinstance(given, dict) else ():
            raise ValueError(f"unknown key '{key}'; {suggest(str(key), cls.model_fields)}")
        return given

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if not (self.error or self.norm_error or self.divergence or self.cosine or self.top_k or self.function):
            raise ValueError("give error, norm_error, divergence, cosine, top_k or function")
        if self.error and self.norm_error:
            raise ValueError("give 'error' or 'norm_error', not both")
        if "agreement" in self.model_fields_set and not self.top_k:
            raise ValueError("'agreement' goes with top_k")
        if (self.function is None) != (self.at_most is None):
            raise ValueError("'function' and 'at_most' go together")
        return self


def _by_output(value: object) -> object:
    """Criteria without an output's name apply to every output, and a bare number is a relative error."""
    if not isinstance(value, dict):
        return value
    is_bare = value.keys() & Criteria.model_fields.keys() and not any(isinstance(one, dict) for one in value.values())
    return {
        name: one if isinstance(one, dict | Criteria) else {"error": one}
        for name, one in ({EVERY_OUTPUT: value} if is_bare else value).items()
    }


ByOutput = Annotated[
    dict[str, Criteria], BeforeValidator(_by_output, json_schema_input_type=Criteria | dict[str, Criteria | float])
]
