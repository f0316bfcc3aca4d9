"""The keys of a source in builder.yaml."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from triton_builder.core.fields import Line, Location, Section
from triton_builder.core.s3_settings import S3
from triton_builder.spec.values import AttributePath, Function, KeyParts, one_of

WeightsKind = Literal["ema", "regular"]


class SourceSpec(Section):
    """A model and its weights: from a factory, Hugging Face or NeMo, or a TorchScript or ONNX checkpoint alone."""

    factory: Function | None = Field(
        None, description="FILE.py:NAME or package.module:NAME of a class or function that returns the module."
    )
    huggingface: Location | None = Field(
        None, description="A transformers model: ORG/NAME[@REVISION], a folder or a URL."
    )
    adapter: Location | None = Field(None, description="A PEFT adapter to merge into it: ORG/NAME, a folder or a URL.")
    nemo: Location | None = Field(None, description="A .nemo file, or its URL.")
    args: dict[str, Any] = Field({}, description="Arguments of the factory or of transformers; NeMo's export config.")
    checkpoint: Location | None = Field(
        None, description="A file, a folder, or an hf:// or s3:// URL. Omit it if the factory loads the weights."
    )
    weights: Annotated[WeightsKind, one_of(WeightsKind)] | None = Field(
        None, description="Which of the checkpoint's weights to take. Default: ema, if it has any."
    )
    prefix: str | None = Field(None, description="Where the weights stand in the checkpoint. Default: found out.")
    rename: dict[KeyParts, KeyParts] = Field({}, description="Parts of the checkpoint's keys, and the module's names.")
    load_into: AttributePath | None = Field(None, description="The sub-module that the checkpoint was saved from.")
    allow_missing: list[Line] = Field([], description="Keys that the checkpoint may lack, by name or pattern.")
    allow_unexpected: list[Line] = Field([], description="Keys that the module may lack, by name or pattern.")
    allow_pickle: bool = Field(False, description="Let the checkpoint run its own code as it loads.")
    s3: S3 = Field(default_factory=S3)
    depends_on: list[Location] = Field([], description="Further files and folders whose change must cause a rebuild.")

    @property
    def is_program(self) -> bool:
        """Whether its checkpoint must hold the model's code too."""
        return self.kind == "checkpoint"

    @property
    def kind(self) -> str:
        """The key that says where the model's code comes from."""
        return next((key for key in CODE_KEYS if getattr(self, key)), "checkpoint")

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        kinds = ", ".join(map(repr, CODE_KEYS))
        given = {key for key in self.model_fields_set if getattr(self, key) not in (None, False, [], {})}
        if len(given & set(CODE_KEYS)) > 1:
            raise ValueError(f"give only one of {kinds}")
        if self.adapter and (self.checkpoint or not self.huggingface):
            raise ValueError("'adapter' goes with its base model under 'huggingface', and with no 'checkpoint'")
        if self.is_program and not self.checkpoint:
            raise ValueError(f"give {kinds}, or a 'checkpoint' that is a TorchScript or ONNX file")
        if self.is_program and (idle := given & {"args", *LOADING_KEYS}):
            raise ValueError(f"'{min(idle)}' needs a 'factory'")
        if not self.checkpoint and (idle := given & LOADING_KEYS):
            raise ValueError(f"'{min(idle)}' needs a 'checkpoint'")
        if uneven := [old for old, new in self.rename.items() if new.count("*") > old.count("*")]:
            raise ValueError(f"rename: the new name of '{uneven[0]}' has more wildcards than it has")
        return self


CODE_KEYS = ("factory", "huggingface", "nemo")
LOADING_KEYS = {"weights", "prefix", "rename", "load_into", "allow_missing", "allow_unexpected", "allow_pickle"}


def file_of(function: str | None) -> str | None:
    """The file in FILE.py:NAME, or None for package.module:NAME."""
    location = (function or "").rpartition(":")[0]
    return location if location.endswith(".py") else None
