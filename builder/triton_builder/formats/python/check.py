"""From a Python model's code to its record. Nothing is exported: the files go to the server as they are."""

import dataclasses
import functools
import logging
from pathlib import Path
from typing import Any

from triton_builder.core.cases import largest_request, within_limit
from triton_builder.core.contract import Contract, Tensor, corners
from triton_builder.core.errors import CheckError, InputError
from triton_builder.formats.python.files import copy_files
from triton_builder.sources.reference import Reference
from triton_builder.spec.project import Project
from triton_builder.spec.schema import Output
from triton_builder.system.cache.store import ARTIFACT, CASES, WARMUP
from triton_builder.system.case_files import write_cases
from triton_builder.verification.artifact import WrongAnswer, check_cases
from triton_builder.verification.compare import Limit, usual_scales
from triton_builder.verification.discovery import discover_contract, why_unbatchable
from triton_builder.verification.repetition import require_repeat

log = logging.getLogger(__name__)


def check_python_model(project: Project, reference: Reference, name: str, folder: Path) -> dict[str, Any]:
    """Fills the entry's folder, and returns the fields of its record."""
    model, dims = project.spec.models[name], project.dims(name)
    log.info("%s: running it, with PyTorch behind its calls", name)
    cases = [
        dataclasses.replace(reference.case(name, sizes, draw), why=why)
        for why, sizes, draw in reference.usual_runs(name)
    ]
    contract = _with_declared_shapes(discover_contract(dims, cases), model.declared_outputs)
    run = functools.partial(reference.run, name)
    require_repeat(cases[0], run(cases[0].inputs, cases[0].sizes))
    limit, checks = Limit(project.tolerance(name), usual_scales(cases)), []
    if model.source:
        try:
            checks = check_cases([reference.python_model(name)], cases, limit)
        except WrongAnswer as wrong:
            raise CheckError(f"its code differs from its source in PyTorch {wrong.message}") from wrong
    copy_files(project, name, folder / ARTIFACT)
    write_cases(folder / CASES, within_limit(cases))
    # While a model loads, those that it calls may not be ready.
    warmup = [] if model.calls else [reference.case(name, corners(dims)[1])]
    write_cases(folder / WARMUP, [dataclasses.replace(case, outputs={}) for case in warmup])
    behind = ", with PyTorch behind its calls" * bool(model.calls)
    notes = [] if model.source else [f"It has no source, so its reference answers are its own code's{behind}."]
    if foreign := reference.python_model(name).not_installed:
        found = f"It imports {', '.join(sorted(foreign))} from PYTHONPATH"
        notes.append(f"{found}. A server elsewhere has only what 'files' and 'requirements' list.")
    return {
        "format": "python",
        "platform": "python",
        "level": "checked" if model.source else "compiled",
        "contract": contract,
        "unbatchable": why_unbatchable(contract, cases, run, limit.tolerance),
        "largest_request": largest_request(cases),
        "tolerance": limit.tolerance,
        "scales": dict(limit.scales),
        "checks": checks,
        "calls": model.calls,
        "requirements": model.requirements,
        "notes": notes,
    }


def _with_declared_shapes(contract: Contract, declared: dict[str, Output]) -> Contract:
    """An axis may depend on the data in a way that no example showed."""

    def merged(tensor: Tensor) -> Tensor:
        if (shape := declared[tensor.name].shape) is None:
            return tensor
        pairs = list(zip(tensor.shape, shape, strict=False))
        if len(shape) != len(tensor.shape) or any(isinstance(axis, int) and axis != seen for seen, axis in pairs):
            raise InputError(f"it returns '{tensor.name}' as {list(tensor.shape)}, and 'outputs' declares {shape}")
        return tensor.model_copy(
            update={"shape": tuple(seen if seen in contract.dims else axis for seen, axis in pairs)}
        )

    return contract.model_copy(update={"outputs": tuple(map(merged, contract.outputs))})
