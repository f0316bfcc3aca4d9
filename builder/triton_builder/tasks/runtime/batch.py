"""The key-value cache of texts that are decoded together."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .interfaces import Array, Arrays, Held, Models, Settings

PARTS = 4  # the inputs of the model that gathers a cache: `past` and `recent` of two batches
Span = tuple[int, int, int, int]  # a part, a row of it, and the first and the end of some positions


@dataclass
class Row:
    job: Any  # None once it has ended; the row stays until the cache is next gathered
    length: int = 0  # its positions in the cache
    encoded: int = 0  # its positions in the cross-attention


class Batch:
    """Rows are aligned at their ends. The cache is never read here, so that it can stay on a GPU."""

    def __init__(self, models: Models, settings: Settings, job: object, encoder_inputs: Arrays | None) -> None:
        self._models, self._settings, self.rows = models, settings, [Row(job)]
        self._past = self._recent = self._empty(1)
        self._cross = None
        if encoder_inputs is not None:
            (encoder, states), (cross, output) = settings["encoder"], settings["cross"]
            encoded = models.hold(encoder, encoder_inputs, states)
            self._cross = models.hold(cross, {"encoder_hidden_states": encoded}, output)
            self.rows[0].encoded = self._cross.shape[2]

    @property
    def live(self) -> list[Row]:
        return [row for row in self.rows if row.job]

    def read(self, prompt: Sequence[int]) -> Array:
        """Feeds a prompt to a batch of one row, and returns the logits after it."""
        size = self._settings["tokens"]
        for start in range(0, len(prompt), size):
            self.tidy()
            logits = self.step(np.array([prompt[start : start + size]], np.int64))
        return logits[0]  # type: ignore[no-any-return]

    def step(self, tokens: Array) -> Array:
        inputs = {"input_ids": tokens, "past": self._past, "recent": self._recent}
        if self._settings["takes_padding"]:
            inputs["padding"] = np.array([[self._length - row.length] for row in self.rows], np.int64)
        if self._cross is not None:
            inputs["cross"] = self._cross
            if self._settings["takes_mask"]:
                lengths = np.array([[row.encoded] for row in self.rows])
                inputs["attention_mask"] = (np.arange(self._cross.shape[2]) < lengths).astype(np.int64)
        logits, self._recent = self._models.call(self._settings["decoder"], inputs, ["logits", "present"])
        for row in self.rows:
            row.length += tokens.shape[1]
        return logits

    def can_take(self, other: "Batch") -> bool:
        return bool(self._settings["takes_padding"]) or self.live[0].length == other.live[0].length

    def tidy(self) -> None:
        """Gathers the cache if the next step would not fit the decoder's dims, or would mostly compute ended rows."""
        is_full = self._recent.shape[2] > self._settings["recent"] or self._length >= self._settings["context"]
        if is_full or 2 * len(self.live) <= len(self.rows):
            self.gather()

    def gather(self, *joining: "Batch") -> None:
        """Moves the live rows' positions into a new `past`, with those of a batch that joins this one."""
        batches = [self, *joining]
        places = [(n, index, row) for n, one in enumerate(batches) for index, row in enumerate(one.rows) if row.job]
        spans = []
        for n, index, row in places:
            old, first = batches[n]._past.shape[2], batches[n]._length - row.length
            spans.append([(2 * n, index, first, old), (2 * n + 1, index, 0, batches[n]._recent.shape[2])])
        past = self._gathered([part for one in batches for part in (one._past, one._recent)], spans, pad_start=True)
        if self._cross is not None and (joining or len(places) < len(self.rows)):
            spans = [[(n, index, 0, row.encoded)] for n, index, row in places]
            self._cross = self._gathered([one._cross for one in batches], spans, pad_start=False)
        self._past, self._recent, self.rows = past, self._empty(len(places)), [row for _, _, row in places]

    def _gathered(self, parts: Sequence[Held], rows: Sequence[Sequence[Span]], *, pad_start: bool) -> Held:
        """Returns a tensor with each row's spans in turn. Padding repeats a position, and so is finite."""
        heads, width = parts[0].shape[1], parts[0].shape[3]
        offsets = np.cumsum([0, *(np.prod(part.shape[:3]) for part in parts)])

        def indices(part: int, row: int, first: int, end: int) -> Array:
            starts = offsets[part] + (row * heads + np.arange(heads)[:, None]) * parts[part].shape[2]
            return np.asarray(starts + np.arange(first, end), np.int64)

        each = [np.concatenate([indices(*span) for span in spans], 1) for spans in rows]
        gaps = [max(one.shape[1] for one in each) - row.shape[1] for row in each]
        padded = [
            np.pad(row, [(0, 0), (gap, 0) if pad_start else (0, gap)], "edge")
            for row, gap in zip(each, gaps, strict=True)
        ]
        unused = [np.empty([1, heads, 0, width], np.float32)] * (PARTS - len(parts))
        inputs = {f"part_{n}": part for n, part in enumerate([*parts, *unused])}
        return self._models.hold(self._settings["gatherer"], inputs | {"index": np.stack(padded)}, "gathered")

    @property
    def _length(self) -> int:
        return int(self._past.shape[2] + self._recent.shape[2])

    def _empty(self, rows: int) -> Array:
        return np.empty([rows, self._settings["heads"], 0, self._settings["width"]], np.float32)
