"""Joins what was built for each type of GPU into one model."""

from collections.abc import Sequence

from triton_builder.core.errors import CheckError, MachineError
from triton_builder.core.evidence import Evidence
from triton_builder.system.cache.store import ARTIFACT, Entry


def assemble(name: str, entries: Sequence[Entry[Evidence]]) -> Entry[Evidence]:
    """Merges the entries of all GPU types. The first is the base; the others add their plans and checks."""
    first, records = entries[0], [entry.record for entry in entries]
    if len(entries) == 1:
        return first
    for other in records[1:]:
        _require_alike(name, first.record, other)
    plans = {f"{ARTIFACT}/{entry.record.plans[0].file}": entry for entry in entries[1:]}
    joined = {
        "plans": [plan for record in records for plan in record.plans],
        "checks": [check for record in records for check in record.checks],
        "left_out": [one for record in records for one in record.left_out],
        "notes": list(dict.fromkeys(note for record in records for note in record.notes)),
        "unbatchable": next(filter(None, (record.unbatchable for record in records)), None),
        "files": first.record.files | {file: entry.record.files[file] for file, entry in plans.items()},
    }
    elsewhere = {file: entry.folder / file for file, entry in plans.items()}
    return Entry(first.folder, first.record.model_copy(update=joined), elsewhere)


def _require_alike(name: str, first: Evidence, other: Evidence) -> None:
    one, two = first.plans[0], other.plans[0]
    both = f"{name}: the plans for {one.gpu_type} and {two.gpu_type}"
    if one.library_version != two.library_version:
        raise MachineError(
            f"{both} are from TensorRT {one.library_version} and {two.library_version}, and a server has one version",
            "Give every machine the TensorRT of the spec's release.",
        )
    if (first.contract, first.weights, one.profiles) != (other.contract, other.weights, two.profiles):
        raise CheckError(
            f"{both} have different tensors, shapes or weights", "Give every machine the same packages and files."
        )
