"""The base of `embed` and `rerank` on texts, whose reference is sentence-transformers."""

import contextlib
import fnmatch
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from triton_builder.core.cases import Arrays
from triton_builder.core.errors import InputError, suggest
from triton_builder.sources.huggingface.encoder import with_own_config
from triton_builder.sources.huggingface.files import FIRST_MODULE_CONFIG, MODULES, MODULES_CONFIG
from triton_builder.sources.huggingface.processors import Processors
from triton_builder.tasks.media.text import Text
from triton_builder.tasks.runtime.interfaces import Row
from triton_builder.tasks.single_pass import SinglePassBuilder
from triton_builder.tasks.tensors import columns

SETTINGS_FILES = (FIRST_MODULE_CONFIG, MODULES_CONFIG)
TOKENIZER_OPTIONS = ("padding", "truncation", "max_length")  # among those for a chat template


class SentencesBuilder(SinglePassBuilder):
    library_class: str
    options = columns("string", "prompt_name", optional=True)

    def ask(self, library: Any, row: Row) -> Row:
        """Returns this instance's answer to a row."""
        raise NotImplementedError

    def around_stand_in(self, library: Any) -> None:
        """Makes the library take the output of the spec's model for its first module's."""
        raise NotImplementedError

    def make_medium(self) -> Text:
        self.library = self._loaded(self.reference.files)
        medium = Text(self.reference, self.library.tokenizer, **_text_settings(self.library))
        self._limit(self.library, medium)
        return medium

    def library_answer(self, row: Row) -> Row:
        return self.ask(self.library, row)

    @property
    def exports_chain(self) -> bool:
        source = self.reference.project.spec.sources[str(self.reference.declared.source)]
        return bool(source.huggingface and source.args.get("sentence_transformers"))

    def cause(self, row: Row, got: Arrays) -> str:
        """Finds a saved setting without which the library agrees with the task."""
        for name, key, files in _without_each_setting(self.reference.files):
            with contextlib.suppress(Exception):  # the library may need that setting
                library = self._loaded(files)
                self._limit(library, self.medium)
                if self.agrees(got, self.ask(library, row)):
                    return f"The cause is '{key}' in its {name}, which this task does not apply."
        if MODULES in self.reference.files.files and self.reference.model and not self.exports_chain:
            return "Give its source args: {sentence_transformers: true}, which exports the library's own modules."
        return super().cause(row, got)

    def prompt_name(self, row: Row) -> str | None:
        return row.get("prompt_name", b"").decode() or None

    def _loaded(self, files: Processors) -> Any:
        from triton_builder.sources.huggingface import chain  # init lists the tasks, and that library is slow to import

        kind = chain.CLASSES[self.library_class]
        model = with_own_config(self.reference.model) if self.is_plain else self.stand_in("last_hidden_state")
        if self.is_plain or MODULES in files.files:
            with files.folder() as folder:
                library = chain.load_library(kind, folder, lambda _: model, self.reference.device)
        else:
            library = kind(modules=[chain.first_module(files, model)], device=self.reference.device)
        if not self.is_plain:
            self.around_stand_in(library)
        self._add_prompts(library)
        return library

    def _add_prompts(self, library: Any) -> None:
        task = self.reference.task
        library.prompts.update(task.prompts)
        library.default_prompt_name = task.default_prompt_name or library.default_prompt_name
        if (name := library.default_prompt_name) and name not in library.prompts:
            raise InputError(f"default_prompt_name: there is no prompt '{name}'; {suggest(name, library.prompts)}")

    def _limit(self, library: Any, medium: Any) -> None:
        if self.reference.task.truncate:
            options = {key: medium.settings.options[key] for key in ("truncation", "max_length")}
            for part in ("common", "text", "chat_template"):
                library[0].processing_kwargs.setdefault(part, {}).update(options)


def _text_settings(library: Any) -> dict[str, Any]:
    """Returns how the library calls its tokenizer. The check shows whether that is all."""
    first = library[0]
    given = first.processing_kwargs
    chat_options = dict(given.get("chat_template") or {})
    options = {"padding": True, "truncation": "longest_first", **given.get("text", {}), **given.get("common", {})}
    settings = {"prompts": dict(library.prompts), "default_prompt_name": library.default_prompt_name or ""}
    if "message" in first.modality_config:
        options |= {key: chat_options.pop(key) for key in TOKENIZER_OPTIONS if key in chat_options}
        settings["restores_suffix"] = chat_options.pop("restore_suffix", True)
        settings |= {"chat_format": first.input_formatter.message_format, "chat_options": chat_options}
    else:
        prompts = {name: prompt for name, prompt in library.prompts.items() if prompt}
        settings["prompt_lengths"] = {
            name: library.preprocess(["a"], prompt=prompt)["prompt_length"] for name, prompt in prompts.items()
        }
    for key in ("return_tensors", "logits_to_keep"):
        options.pop(key, None)
    return settings | {"options": options}


def _without_each_setting(files: Processors) -> Iterator[tuple[str, str, Processors]]:
    """Yields a file's name, one of its keys, and the files without that key."""
    names = {name for pattern in SETTINGS_FILES for name in fnmatch.filter(files.files, pattern)}
    with tempfile.TemporaryDirectory() as scratch:
        changed = Path(scratch, "changed.json")
        for name in sorted(names):
            for key in (settings := files.read(name)):
                changed.write_text(json.dumps({other: value for other, value in settings.items() if other != key}))
                yield name, key, Processors({**files.files, name: changed})
