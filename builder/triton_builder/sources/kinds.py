"""Lists every kind of source, in the order in which `init` tries them."""

from triton_builder.sources.base import Source
from triton_builder.sources.exported import ExportedFile
from triton_builder.sources.factory import Factory
from triton_builder.sources.huggingface import HuggingFace
from triton_builder.sources.nemo import Nemo

SOURCES: dict[str, Source] = {source.key: source for source in (Factory(), HuggingFace(), Nemo(), ExportedFile())}
