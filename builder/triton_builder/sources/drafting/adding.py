"""Adds a draft to a spec that exists. It inserts lines, so all that the user has written stays as it is."""

import textwrap
from collections.abc import Mapping
from typing import Any

import yaml

from triton_builder.core.axes import dims_in
from triton_builder.core.errors import InputError
from triton_builder.sources.drafting.draft import Block, Draft, Noted, lines_of
from triton_builder.spec.loader import SpecLoader


def with_draft(text: str, draft: Draft) -> str:
    """It renames the draft's tasks where their names are taken."""
    spec = yaml.load(text, SpecLoader)
    if "extends" in spec:
        raise InputError("it extends another spec", "Add the model to that one.")
    taken = {name for section in ("models", "ensembles", "tasks") for name in spec.get(section) or ()}
    for name in [*draft.models, *draft.ensembles]:
        if name in taken:
            raise InputError(f"it has a model '{name}' already")
    for name in draft.all_sources.keys() & (spec.get("sources") or {}).keys():
        raise InputError(f"it has a source '{name}' already")
    draft.tasks = _under_free_names(draft, taken)
    _give_dims_to_models(draft, spec.get("dims") or {})
    if lacking := [line for line in draft.requirements if line not in spec.get("requirements", ())]:
        draft.notes.append(f"For --in-container and --ray, add these to 'requirements': {', '.join(lacking)}.")
    sections = {
        "sources": draft.all_sources,
        "models": draft.models,
        "ensembles": draft.ensembles,
        "tasks": draft.tasks,
    }
    for section, entries in sections.items():
        if entries:
            text = _inserted(text, section, entries)
    return text


def _under_free_names(draft: Draft, taken: set[str]) -> Block:
    tasks = Block()
    for name, entry in draft.tasks.items():
        if name in taken:
            task, comment = (entry.value, entry.comment) if isinstance(entry, Noted) else (entry, "")
            tasks[f"{name}_{draft.name}"] = Noted(
                {"kind": name, **(task if isinstance(task, Mapping) else {"model": task})}, comment
            )
        else:
            tasks[name] = entry
    return tasks


def _give_dims_to_models(draft: Draft, shared: Mapping[str, Any]) -> None:
    """A model's own dim inherits the keys that it lacks from a shared one of its name, so it gets those too."""
    dims = {name: entry.value if isinstance(entry, Noted) else entry for name, entry in draft.dims.items()}
    for model in draft.models.values():
        inputs = (entry.value if isinstance(entry, Noted) else entry for entry in model["inputs"].values())
        used = {dim for tensor in inputs for axis in tensor.get("shape", ()) for dim in dims_in(axis)}
        own = Block({name: sizes for name, sizes in dims.items() if name in used} | dict(model.get("dims", {})))
        for name, sizes in own.items():
            if isinstance(sizes, Mapping) and isinstance(shared.get(name), Mapping):
                neutral = {"min": 1, "step": 1, "budget": 2**31 - 1}
                own[name] = {
                    **sizes,
                    **{key: neutral[key] for key in neutral if key in shared[name] and key not in sizes},
                }
        if own:
            model["dims"] = own


def _inserted(text: str, section: str, entries: Block) -> str:
    lines = text.splitlines(keepends=True)
    line_end = "\r\n" if "\r\n" in text else "\n"
    lines[-1] = lines[-1].rstrip("\r\n") + line_end
    root = yaml.compose(text, SpecLoader)
    assert isinstance(root, yaml.MappingNode)  # it has been read as a spec
    found = [value for key, value in root.value if key.value == section]
    if root.flow_style or (found and isinstance(found[0], yaml.MappingNode) and found[0].flow_style):
        raise InputError(f"its '{section}' are written in braces", "Write each entry on a line of its own.")
    if found and not isinstance(found[0], yaml.MappingNode):
        raise InputError(f"its '{section}' is empty", "Remove that line.")
    added = "".join(lines_of(entries, ""))
    if not found:
        return "".join(lines) + f"\n{section}:\n{textwrap.indent(added, '  ')}".replace("\n", line_end)
    end = _last_line(found[0]) + 1
    indented = textwrap.indent(added, " " * found[0].value[0][0].start_mark.column)
    return "".join([*lines[:end], indented.replace("\n", line_end), *lines[end:]])


def _last_line(node: yaml.Node) -> int:
    """A block's own end lies after the comments that belong to the next section."""
    if isinstance(node, yaml.ScalarNode) or getattr(node, "flow_style", False):
        return int(node.end_mark.line - (node.end_mark.column == 0))
    children = node.value if isinstance(node, yaml.SequenceNode) else [part for pair in node.value for part in pair]
    return max(map(_last_line, children))
