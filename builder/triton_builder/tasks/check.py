"""Writes a task's files, and checks them against transformers with eager PyTorch behind their calls."""

import logging
import math
from pathlib import Path
from typing import Any

from triton_builder.core.cases import Case
from triton_builder.core.evidence import Check, Evidence
from triton_builder.sources.reference import Reference
from triton_builder.spec.project import Project
from triton_builder.tasks.check_decoding import check_decoding
from triton_builder.tasks.check_unary import check_unary
from triton_builder.tasks.original import Original
from triton_builder.tasks.signatures import server_packages

log = logging.getLogger(__name__)


def check_task(
    project: Project, reference: Reference, name: str, folder: Path, provenance: dict[str, Any]
) -> tuple[Evidence, list[Case]]:
    """Returns the evidence and the cases to record. `provenance` has the weights and tools."""
    log.info("%s: comparing it with transformers", name)
    original, tolerance = Original(project, reference, name), project.tolerance(name)
    compared, fields = (check_decoding if project.decodes(name) else check_unary)(original, folder)
    public = sorted((one for one in compared if not one.is_private), key=lambda one: not one.is_usual)
    certain = [one for one in public if one.is_certain]
    notes, outputs = fields.pop("notes"), [tensor.name for tensor in fields["contract"].outputs]
    if tied := [one.case.why for one in compared if not one.is_certain]:
        notes.append(f"A tie between two tokens decides the text, so it was not compared, for: {'; '.join(tied)}.")
    evidence = Evidence(
        format="python",
        platform="python",
        level="checked" if certain else "compiled",
        task=project.kind_of_task(name),
        tolerance=tolerance,
        tolerances=(tolerance, math.nextafter(tolerance, 1)),  # it decides what counts as a tie
        checks=[
            Check(sizes=one.case.sizes, why=one.case.why, errors={outputs[0]: 0, **one.errors})
            for one in compared
            if one.is_certain
        ],
        random_outputs=[] if certain else outputs[:1],
        usual_cases=sum(one.is_usual for one in certain or public),
        requirements=server_packages(project, name),
        notes=notes,
        **provenance,
        **fields,
    )
    return evidence, [one.case for one in certain or public]
