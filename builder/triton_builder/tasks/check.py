"""Writes a task's files, and checks them against transformers with eager PyTorch behind their calls."""

import logging
from pathlib import Path
from typing import Any

from triton_builder.core.cases import Case
from triton_builder.core.errors import CheckError
from triton_builder.core.evidence import Evidence
from triton_builder.sources.reference import Reference
from triton_builder.spec.project import Project
from triton_builder.tasks.check_decoding import check_decoding
from triton_builder.tasks.check_unary import check_unary
from triton_builder.tasks.original import Original
from triton_builder.tasks.signatures import server_packages
from triton_builder.verification.verdict import decide

log = logging.getLogger(__name__)


def check_task(
    project: Project, reference: Reference, name: str, folder: Path, provenance: dict[str, Any]
) -> tuple[Evidence, list[Case]]:
    """Returns the evidence and the cases to record. `provenance` has the weights and tools."""
    log.info("%s: comparing it with transformers", name)
    original = Original(project, reference, name)
    compared, fields = (check_decoding if project.decodes(name) else check_unary)(original, folder)
    public = [one for one in compared if not (one.is_private or one.proves_nothing)]
    if not public:
        raise CheckError(
            "a tie between two tokens decides every text from its start, so no server could be checked",
            "Check that the weights are trained ones. Or use a higher precision, which leaves fewer ties.",
            code="ties",
        )
    public.sort(key=lambda one: not one.is_usual)
    verdict = decide(result for one in compared for result in one.results)
    notes = fields.pop("notes")
    if tied := [one.case.why for one in compared if one.has_tie]:
        notes.append(f"A server's text is compared only up to its first tie between tokens, for: {'; '.join(tied)}.")
    evidence = Evidence(
        format="python",
        platform="python",
        level="checked",
        task=project.kind_of_task(name),
        tolerance=project.tolerance(name),
        usual_cases=sum(one.is_usual for one in public),
        requirements=server_packages(project, name),
        notes=notes,
        **verdict.as_evidence,
        **provenance,
        **fields,
    )
    return evidence, [one.case for one in public]
