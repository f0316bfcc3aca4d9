"""Holds a draft spec with its comments, and renders it as YAML."""

import re
import typing
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from triton_builder.core.contract import ExportFormatName
from triton_builder.core.releases import DEFAULT_RELEASE
from triton_builder.spec.loader import on_one_line

BATCH_SIZES = {"min": 1, "opt": 2, "max": 8}


@dataclass(frozen=True)
class Noted:
    value: Any
    comment: str


class Block(dict[str, Any]):
    """A mapping that is written with one line for each key. Any other value is written on its key's line."""


@dataclass
class Draft:
    name: str
    source: Block
    dims: Block
    models: Block
    notes: list[str] = field(default_factory=list)  # what the user should look at before building
    tasks: Block = field(default_factory=Block)
    requirements: list[str] = field(default_factory=list)
    transformers: Any = None  # what was learnt of a transformers model, from which its tasks are drafted
    # For a whole repository, which has no one `name` and `source`.
    sources: Block = field(default_factory=Block)
    ensembles: Block = field(default_factory=Block)
    repository: Noted | None = None

    @property
    def all_sources(self) -> Block:
        return Block({self.name: self.source}) if self.source else self.sources

    def text(self) -> str:
        sections = [
            Block(version=1, triton=Noted(DEFAULT_RELEASE, "the release of NVIDIA's Triton container to build for")),
            *(
                [Block(requirements=Noted(self.requirements, "for --in-container and --ray"))]
                if self.requirements
                else []
            ),
            *([Block(repository=self.repository)] if self.repository else []),
            *([Block(sources=self.all_sources)] if self.all_sources else []),
            *([Block(dims=Noted(self.dims, "the sizes that are exported, checked and served"))] if self.dims else []),
            Block(models=Noted(self.models, "one Triton model each")),
            *([Block(ensembles=self.ensembles)] if self.ensembles else []),
            *([Block(tasks=self.tasks)] if self.tasks else []),
        ]
        head = [f"# {_one_line(line)}" for line in ("Build with: triton-builder build", *self.notes)]
        return "\n".join(head) + "\n" + "\n".join("".join(lines_of(section, "")) for section in sections)


def model_block(source: str, form: str, inputs: Mapping[str, Any], outputs: object, **keys: Any) -> Block:
    block = Block(source=source, **keys)
    block["format"] = Noted(form, f"one of {', '.join(typing.get_args(ExportFormatName))}")
    block["precision"] = Noted(
        "fp32", "fp16 is faster on a GPU, and int8 as onnx on a CPU; clients send the same tensors"
    )
    block["inputs"] = Block(inputs)
    return Block(block | {"outputs": outputs}) if outputs else block


def model_name(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", text.lower()).strip("_")[:100] or "model"


def lines_of(block: Block, indent: str) -> Iterator[str]:
    for key, entry in block.items():
        value, note = (entry.value, entry.comment) if isinstance(entry, Noted) else (entry, "")
        comment = f"  # {_one_line(note)}" if note else ""
        if isinstance(value, Block):
            yield f"{indent}{on_one_line(key)}:{comment}\n"
            yield from lines_of(value, f"{indent}  ")
        else:
            yield f"{indent}{on_one_line(key)}: {on_one_line(value)}{comment}\n"


def _one_line(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)
