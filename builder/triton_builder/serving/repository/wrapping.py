"""Puts an ensemble with the user's tensor names in front of a model whose back end dictates other names."""

from collections.abc import Mapping, Sequence

from triton_builder.core.contract import Contract, Tensor
from triton_builder.core.evidence import Evidence, Step
from triton_builder.system.cache.store import CASES


def in_front(evidence: Evidence, inner: str, names: Mapping[str, str]) -> Evidence:
    """Returns the ensemble's share: the contract, the verdict and the cases. `names` gives the back end's names."""
    sent = evidence.contract.for_clients
    step = Step(
        model=inner,
        inputs={names[tensor.name]: tensor.name for tensor in sent.inputs},
        outputs={names[tensor.name]: tensor.name for tensor in sent.outputs},
    )
    return evidence.model_copy(
        update={"platform": "ensemble", "steps": [step], "files": {CASES: evidence.files[CASES]}}
    )


def behind(evidence: Evidence, names: Mapping[str, str]) -> Evidence:
    """Returns the inner model's share: the artifact, under the back end's names."""

    def renamed(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return tuple(tensor.model_copy(update={"name": names[tensor.name]}) for tensor in tensors)

    own = evidence.contract
    state = {names[name]: names[output] for name, output in own.state.items()}
    contract = Contract(dims=own.dims, inputs=renamed(own.inputs), outputs=renamed(own.outputs), state=state)
    files = {file: digest for file, digest in evidence.files.items() if file != CASES}
    told_in_front: dict[str, list[object]] = {"checks": [], "left_out": [], "notes": [], "details": []}
    return evidence.model_copy(update={"contract": contract, "files": files, **told_in_front})
