"""Writes a task's files, and checks them against its library, with eager PyTorch behind their calls."""

import logging
from pathlib import Path
from typing import Any

from triton_builder.core.cases import Case
from triton_builder.core.errors import CheckError
from triton_builder.core.evidence import Evidence
from triton_builder.sources.huggingface.quiet import quiet_libraries
from triton_builder.sources.reference import Reference
from triton_builder.spec.project import Project
from triton_builder.tasks.kinds import written_task
from triton_builder.tasks.packages import server_packages
from triton_builder.tasks.reference import LibraryReference
from triton_builder.verification.verdict import decide

log = logging.getLogger(__name__)


def check_task(
    project: Project, reference: Reference, name: str, folder: Path, provenance: dict[str, Any]
) -> tuple[Evidence, list[Case]]:
    """Returns the evidence and the cases to record. `provenance` has the weights and tools."""
    log.info("%s: comparing it with its library", name)
    with quiet_libraries():
        builder = written_task(LibraryReference(project, reference, name), folder)
        compared = builder.compare()
    public = [one for one in compared if not (one.is_private or one.proves_nothing)]
    if not public:
        raise CheckError(
            "a tie decides every answer from its start, so no server could be checked",
            "Check that the weights are trained ones. Or use a higher precision, which leaves fewer ties.",
            code="ties",
        )
    public.sort(key=lambda one: not one.is_usual)
    verdict = decide(result for one in compared for result in one.results)
    notes = builder.notes
    if tied := [one.case.why for one in compared if one.has_tie]:
        notes.append(f"A server's answer is compared only up to its first tie, for: {'; '.join(tied)}.")
    evidence = Evidence(
        format="python",
        platform="python",
        level="checked",
        task=project.kind_of_task(name),
        contract=builder.contract,
        tolerance=project.tolerance(name),
        usual_cases=sum(one.is_usual for one in public),
        requirements=server_packages(project, name),
        notes=notes,
        **verdict.as_evidence,
        **provenance,
        **builder.evidence(),
    )
    return evidence, [one.case for one in public]
