"""Loads YAML with size limits, and without PyYAML's silent misreadings of duplicate keys and numbers."""

import re
from typing import Any

import yaml

MOST_BYTES = 2**20
MOST_LEVELS = 32
MOST_VALUES = 100_000  # with aliases expanded
INT, FLOAT = "tag:yaml.org,2002:int", "tag:yaml.org,2002:float"
DECIMAL = r"[-+]?[0-9][0-9_]*"


class SpecLoader(yaml.SafeLoader):
    def __init__(self, stream: str | bytes) -> None:
        super().__init__(stream)
        self._level = 0
        self._extents: dict[int, tuple[int, int]] = {}  # values and levels, by a finished node's id

    def compose_node(self, parent: Any, index: Any) -> Any:
        mark = self.peek_event().start_mark
        self._level += 1
        if self._level > MOST_LEVELS:
            raise _refusal(f"a spec may nest {MOST_LEVELS} levels deep", mark)
        is_alias = self.check_event(yaml.AliasEvent)
        node = super().compose_node(parent, index)
        self._level -= 1
        if not is_alias:
            self._extents[id(node)] = self._extent(node)
        if id(node) not in self._extents:
            raise _refusal("an alias may not stand inside its own anchor", mark)
        values, levels = self._extents[id(node)]
        if values > MOST_VALUES or self._level + levels > MOST_LEVELS:
            raise _refusal(f"a spec may hold {MOST_VALUES} values on {MOST_LEVELS} levels, aliases expanded", mark)
        return node

    def _extent(self, node: Any) -> tuple[int, int]:
        if isinstance(node, yaml.ScalarNode):
            return 1, 1
        children = node.value if isinstance(node, yaml.SequenceNode) else [part for pair in node.value for part in pair]
        extents = [self._extents[id(child)] for child in children]
        return 1 + sum(values for values, _ in extents), 1 + max((levels for _, levels in extents), default=0)

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise _refusal(f"'{key.value}' is given twice (duplicate key)", key.start_mark)
            seen.add(key.value)
        return node


class _SpecDumper(yaml.SafeDumper):
    """Quotes each string that SpecLoader would take for a number."""


def on_one_line(value: object) -> str:
    """Formats a value as one line of YAML. It is dumped as a list item, so that no document marker follows."""
    text = yaml.dump(
        [value], Dumper=_SpecDumper, default_flow_style=True, width=2**31, sort_keys=False, allow_unicode=True
    )
    return text.strip()[1:-1]


def _refusal(problem: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


def _number(loader: yaml.SafeLoader, node: Any) -> object:
    """Constructs a number, reading 016 as sixteen and 1:30 as text. YAML 1.1 takes them for octal and base 60."""
    if ":" in node.value:
        return node.value
    if re.fullmatch(DECIMAL, node.value):
        return int(node.value.replace("_", ""))
    return loader.construct_yaml_int(node) if node.tag == INT else loader.construct_yaml_float(node)


# YAML 1.1 takes 08 and 1e-5 for strings.
for _tag, _pattern in ((INT, DECIMAL), (FLOAT, r"[-+]?\d+(\.\d*)?[eE][-+]?\d+")):
    SpecLoader.add_constructor(_tag, _number)
    for _kind in (SpecLoader, _SpecDumper):
        _kind.add_implicit_resolver(_tag, re.compile(f"^{_pattern}$"), list("-+0123456789"))
