"""Describes a front model: its signature, its share of the evidence, and its files."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path

from triton_builder.core import axes
from triton_builder.core.contract import BATCH, Contract
from triton_builder.core.evidence import Evidence
from triton_builder.serving.front.signature import Signature
from triton_builder.spec.schema import Model
from triton_builder.system.cache.store import CASES, LABELS

PACKAGE = "front_runtime"


def signature_of(contract: Contract, model: Model, *, batches: bool = False) -> Signature:
    """Where Triton `batches`, a [batch] tensor travels as [batch, 1]."""
    shapes = {tensor.name: list(tensor.served_shape) for tensor in contract.tensors}
    return Signature(
        shapes={name: [*shape, 1] if batches and shape == [BATCH] else shape for name, shape in shapes.items()},
        dtypes={tensor.name: tensor.dtype for tensor in contract.inputs},
        dims={name: dim.model_dump(exclude={"opt"}) for name, dim in contract.dims.items()},
        defaults=model.defaults,
        pad_values={name: tensor.pad_value for name, tensor in model.inputs.items()},
        padded_dims=model.batching.pad,
        length_ranges={
            name: list(tensor.range)
            for name, tensor in model.inputs.items()
            if tensor.range and any(dim in model.batching.pad for bound in tensor.range for dim in axes.dims_in(bound))
        },
    )


def front_evidence(evidence: Evidence, model: Model, inner: str) -> Evidence:
    """The front model has the contract that clients see, the verdict, the cases and the labels."""
    inputs = tuple(
        tensor.model_copy(
            update={"optional": tensor.name in model.defaults, "default": model.defaults.get(tensor.name)}
        )
        for tensor in evidence.contract.inputs
    )
    contract = evidence.contract.model_copy(update={"inputs": inputs})
    files = {file: digest for file, digest in evidence.files.items() if file == CASES or file.startswith(LABELS)}
    return evidence.model_copy(update={"platform": "python", "contract": contract, "calls": [inner], "files": files})


def version_files(signature: Signature, inner: str, inner_names: Mapping[str, str]) -> dict[str, bytes]:
    """Returns the files of the version's folder. NVIDIA's image lacks this package, so they hold what they import."""
    settings = {"inner": inner, "inner_names": inner_names, "signature": dataclasses.asdict(signature)}
    here = Path(__file__).parent
    return {
        "model.py": f"from {PACKAGE}.model import TritonPythonModel\n".encode(),
        "front.json": json.dumps(settings, indent=1).encode(),
        f"{PACKAGE}/__init__.py": b"",
        f"{PACKAGE}/axes.py": Path(axes.__file__).read_bytes(),
        f"{PACKAGE}/model.py": (here / "model.py").read_bytes(),
        f"{PACKAGE}/signature.py": (here / "signature.py").read_bytes().replace(axes.__name__.encode(), b".axes"),
    }
