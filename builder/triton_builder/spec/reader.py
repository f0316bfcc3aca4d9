"""Reads a spec file, and reports all that is wrong with it at once."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pydantic
import yaml

from triton_builder.core.errors import InputError, suggest
from triton_builder.spec.derived import with_derived_dims_inlined
from triton_builder.spec.loader import MOST_BYTES, SpecLoader
from triton_builder.spec.overrides import apply_override, overrides_in
from triton_builder.spec.project import Project
from triton_builder.spec.references import Place, Problem, wrong_references
from triton_builder.spec.rules import FormatRules, wrong_settings, wrong_sizes
from triton_builder.spec.schema import Spec

MAPPING = "the spec"  # stands for the file of one that was given as a mapping


def _read_document(path: Path) -> tuple[bytes, dict[str, Any]]:
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
        if len(content) > MOST_BYTES:
            raise InputError(f"{path} is larger than a spec may be, {MOST_BYTES // 2**20} MiB")
        document = yaml.load(content, SpecLoader)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}", "Name the spec: triton-builder build SPEC.") from error
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        odd_spaces = b"\t" in content or "\N{NO-BREAK SPACE}".encode() in content
        fix = "The file has tabs or no-break spaces, which YAML does not take for spaces." if odd_spaces else ""
        if "escape" in str(error.problem):
            fix = "In double quotes a backslash starts an escape. Write paths with /."
        raise InputError(f"{path}{line}: {error.problem}", fix) from error
    except yaml.reader.ReaderError as error:
        # A character that is not allowed has its place in the text, and a byte that does not decode in the file.
        before = (content.decode(errors="replace") if error.encoding == "unicode" else content.decode("latin1"))[
            : error.position
        ]
        what = "a control character" if error.encoding == "unicode" else "a character that is not UTF-8"
        raise InputError(f"{path}:{before.count(chr(10)) + 1}: this line has {what}", "Save it as UTF-8.") from error
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{path} is not readable as YAML: {error}") from error
    if not isinstance(document, dict):
        raise InputError(f"{path}: a spec is a mapping with the keys 'sources' and 'models'")
    return content, document


def _as_document(spec: Mapping[str, Any]) -> tuple[bytes, dict[str, Any]]:
    try:
        document = json.loads(json.dumps(dict(spec), default=os.fspath))
    except (TypeError, ValueError) as error:
        raise InputError(f"a spec holds only texts, numbers, paths, lists and mappings: {error}") from None
    return yaml.safe_dump(document, sort_keys=False).encode(), document


def read_project(
    spec: Path | Mapping[str, Any], overrides: Sequence[str], formats: Mapping[str, FormatRules]
) -> Project:
    """A mapping is read as if it were a file in the working folder."""
    path = spec if isinstance(spec, Path) else Path(MAPPING)
    content, document = _read_document(path) if isinstance(spec, Path) else _as_document(spec)
    if "extends" in document:
        changes, base = document, path.parent / str(document["extends"]).replace("\\", "/")
        if not (isinstance(document["extends"], str) and base.is_file()):
            raise InputError(
                f"{path}: extends: {document['extends']!r} is not a file", "Its path is relative to this file."
            )
        content, document = _read_document(base)
        if "extends" in document:
            raise InputError(f"{path}: {base} extends another spec in turn", "Extend that one.")
        path, overrides = base, [*overrides_in(changes, document), *overrides]
    for override in overrides:
        document = apply_override(document, override)
    document = with_derived_dims_inlined(document)
    problems = list(wrong_references(document))
    try:
        project = Project(Spec.model_validate(document), path.parent.resolve() / path.name, tuple(overrides))
    except pydantic.ValidationError as error:
        problems = [*_shape_problems(error, document), *problems]
    else:
        # Sizes can be worked out only once every name is defined.
        problems += [*(() if problems else wrong_sizes(project, formats)), *wrong_settings(project, formats)]
        if not problems:
            return project
    tree = yaml.compose(content, SpecLoader)
    assert tree is not None
    lines = []
    for place, problem in sorted(problems, key=lambda problem: _line(tree, problem[0])):
        key = ".".join(map(str, place))
        origin = _override_of(key, overrides) or (MAPPING if path.name == MAPPING else f"{path}:{_line(tree, place)}")
        lines.append(f"{origin}: {key}: {problem}")
    raise InputError("\n".join(lines))


def _override_of(key: str, overrides: Sequence[str]) -> str | None:
    """Names the last override that set this key, a key inside it, or one that contains it."""
    for override in reversed(overrides):
        changed = override.partition("=")[0] + "."
        if changed.startswith(f"{key}.") or f"{key}.".startswith(changed):
            return f"override '{override}'"
    return None


def _shape_problems(error: pydantic.ValidationError, document: Any) -> Iterator[Problem]:
    seen = set()
    for detail in error.errors():
        if detail["type"] == "extra_forbidden":
            place = detail["loc"]
            problem = f"unknown key; {suggest(str(place[-1]), _keys_at(place[:-1]))}"
        elif detail["type"] == "missing":
            place, problem = detail["loc"], "this is required"
        elif detail["type"] == "model_type":
            place, problem = detail["loc"], f"expected a mapping, got {detail['input']!r}"
        else:
            place = _written_part(detail["loc"], document)
            problem = str(detail.get("ctx", {}).get("error") or f"{detail['msg']}, got {detail['input']!r}")
        # Each alternative of a union has its own complaint.
        if place not in seen:
            seen.add(place)
            yield place, problem


def _written_part(place: Place, node: Any) -> Place:
    """Returns an error's location without the names that pydantic inserts for the alternatives of a union."""
    written = []
    for key in place:
        children = dict(enumerate(node)) if isinstance(node, list) else node
        if isinstance(children, dict) and key in children:
            written.append(key)
            node = children[key]
    return tuple(written)


def _keys_at(place: Place) -> list[str]:
    schema = Spec.model_json_schema()

    def section(node: dict[str, Any]) -> dict[str, Any]:
        reference = next((option["$ref"] for option in node.get("anyOf", [node]) if "$ref" in option), None)
        return dict(schema["$defs"][reference.rpartition("/")[2]]) if reference else node

    node = schema
    for key in place:
        node = section(node.get("properties", {}).get(key) or node.get("items") or node["additionalProperties"])
    return list(node["properties"])


def _line(node: yaml.Node, place: Place) -> int:
    """Returns the line number of a key, or of the nearest enclosing key that the file has."""
    line = node.start_mark.line
    for key in place:
        if isinstance(node, yaml.MappingNode) and (pairs := [pair for pair in node.value if pair[0].value == key]):
            line, node = pairs[0][0].start_mark.line, pairs[0][1]
        elif isinstance(node, yaml.SequenceNode) and isinstance(key, int) and key < len(node.value):
            node = node.value[key]
            line = node.start_mark.line
        else:
            break
    return line + 1
