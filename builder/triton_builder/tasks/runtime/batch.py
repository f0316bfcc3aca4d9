"""The cache of texts that are decoded together."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .interfaces import Array, Arrays, DeviceTensor, Models

PARTS = 4  # of a cache that is gathered: `past` and `recent` of two batches
# The gatherer has one half for a cache and one for an encoder's states. The unused half gets these empty inputs.
NOTHING_TO_GATHER: Arrays = {
    **{f"part_{number}": np.empty([1, 1, 0, 1], np.float32) for number in range(PARTS)},
    "index": np.empty([1, 1, 0], np.int64),
    **{f"states_{number}": np.empty([0, 1, 1], np.float32) for number in range(2)},
    "states_index": np.empty([0], np.int64),
}
Span = tuple[int, int, int, int]  # a part, a row of it, and the first and the end of some positions


@dataclass(frozen=True)
class DecoderSettings:
    decoder: str
    gatherer: str  # the model that rearranges the cache
    batch: int
    tokens: int  # in one step
    recent: int
    context: int  # the positions of a whole text
    budget: int  # the most rows times their positions
    heads: int
    width: int
    state: int  # the size of a row's recurrent state, or 0 if it has none
    takes_padding: bool
    encoder: Sequence[str] = ()  # a model and its output
    cross: Sequence[str] = ()  # likewise; without it, the decoder takes the encoder's states themselves
    takes_mask: bool = False  # for the encoder's positions


@dataclass
class CacheRow:
    job: Any  # None once it has ended; the row stays until the cache is next gathered
    slot: int = 0  # its row in the cache's tensors
    length: int = 0  # its positions in the cache
    encoded: int = 0  # its positions in the cross-attention


class Batch:
    """Rows are aligned at their ends. Keys and values are never read here, so that they can stay on a GPU."""

    def __init__(self, models: Models, settings: DecoderSettings, job: object, encoder_inputs: Arrays | None) -> None:
        self._models = models
        self._settings = settings
        self.rows = [CacheRow(job)]
        self._past = self._recent = self._empty(1)
        self._state = np.zeros([1, settings.state], np.float32)
        # Keys and values as [rows, heads, positions, width], or the encoder's states as [rows, positions, width].
        self._cross = None
        self._cross_jobs = [job]  # whose each row of `_cross` is
        if encoder_inputs is not None:
            encoder, states = settings.encoder
            self._cross = models.hold(encoder, encoder_inputs, states)
            if settings.cross:
                cross, output = settings.cross
                self._cross = models.hold(cross, {"encoder_hidden_states": self._cross}, output)
            self.rows[0].encoded = self._cross.shape[-2]

    @property
    def live(self) -> list[CacheRow]:
        return [row for row in self.rows if row.job]

    def read(self, prompt: Sequence[int]) -> Array:
        """Feeds a prompt to a batch of one row, and returns the logits after it."""
        size = self._settings.tokens
        for start in range(0, len(prompt), size):
            self.tidy()
            logits = self.step(np.array([prompt[start : start + size]], np.int64))
        return logits

    def step(self, tokens: Array) -> Array:
        settings = self._settings
        inputs = {"input_ids": tokens, "past": self._past, "recent": self._recent}
        if settings.takes_padding:
            inputs["padding"] = np.array([[self._length - row.length] for row in self.rows], np.int64)
        if self._cross is not None:
            inputs["cross" if settings.cross else "encoder_hidden_states"] = self._cross
            if settings.takes_mask:
                lengths = np.array([[row.encoded] for row in self.rows])
                inputs["attention_mask"] = (np.arange(self._cross.shape[-2]) < lengths).astype(np.int64)
        if settings.state:
            inputs["state"] = self._state
            outputs = ["logits", "present", "next_state"]
            logits, self._recent, self._state = self._models.call(settings.decoder, inputs, outputs)
        else:
            logits, self._recent = self._models.call(settings.decoder, inputs, ["logits", "present"])
        for row in self.rows:
            row.length += tokens.shape[1]
        return logits

    def branch(self, job: object, parents: Sequence[int]) -> None:
        """Replaces a job's rows with copies of those among them that `parents` names, as beam search asks."""
        places = [place for place, row in enumerate(self.rows) if row.job is job]
        copies = [dataclasses.replace(self.rows[places[parent]]) for parent in parents]
        self.rows[places[0] : places[-1] + 1] = copies

    def can_take(self, other: "Batch") -> bool:
        own, new = self.live[0], other.live[0]
        is_aligned = self._settings.takes_padding or own.length == new.length
        return is_aligned and (self._settings.takes_mask or own.encoded == new.encoded)

    def tidy(self) -> None:
        """Gathers the cache if rows have branched, if the next step would not fit, or if most rows have ended."""
        has_branched = [row.slot for row in self.rows] != list(range(self._past.shape[0]))
        is_full = self._recent.shape[2] > self._settings.recent or self._length >= self._settings.context
        is_over_budget = len(self.rows) * self._length > self._settings.budget and len(self.live) < len(self.rows)
        if has_branched or is_full or is_over_budget or 2 * len(self.live) <= len(self.rows):
            self.gather()

    def gather(self, *joining: "Batch") -> None:
        """Moves the live rows' positions into a new `past`, with those of a batch that joins this one."""
        batches = [self, *joining]
        kept = [(number, row) for number, batch in enumerate(batches) for row in batch.live]
        spans = [batches[number]._spans(row, first_part=2 * number) for number, row in kept]
        parts = [part for batch in batches for part in (batch._past, batch._recent)]
        past = self._gathered(parts, spans, pad_start=True)
        jobs = [row.job for _, row in kept]
        # A job that has just left may join again with other audio, as Whisper's do for each window.
        if self._cross is not None and (joining or jobs != self._cross_jobs):
            self._cross = self._gathered_cross([batch._cross for batch in batches], kept)
        self._cross_jobs = jobs
        self._state = np.stack([batches[number]._state[row.slot] for number, row in kept])
        self._past, self._recent = past, self._empty(len(kept))
        self.rows = [dataclasses.replace(row, slot=slot) for slot, (_, row) in enumerate(kept)]

    def _gathered_cross(self, parts: Sequence[DeviceTensor], kept: Sequence[tuple[int, CacheRow]]) -> DeviceTensor:
        """`kept` has each row with the number of its part."""
        if self._settings.cross:
            return self._gathered(
                parts, [[(number, row.slot, 0, row.encoded)] for number, row in kept], pad_start=False
            )
        own, *joining = parts  # at most one batch joins, and only if its states have the same length
        inputs = {
            "states_0": own,
            "states_1": joining[0] if joining else np.empty([0, *own.shape[1:]], np.float32),
            "states_index": np.array([number * own.shape[0] + row.slot for number, row in kept], np.int64),
        }
        return self._models.hold(self._settings.gatherer, {**NOTHING_TO_GATHER, **inputs}, "gathered_states")

    def _spans(self, row: CacheRow, first_part: int) -> list[Span]:
        """Returns where a row's positions are: in `past` after its padding, and in all of `recent`."""
        in_past = first_part, row.slot, self._length - row.length, self._past.shape[2]
        in_recent = first_part + 1, row.slot, 0, self._recent.shape[2]
        return [in_past, in_recent]

    def _gathered(
        self, parts: Sequence[DeviceTensor], rows: Sequence[Sequence[Span]], *, pad_start: bool
    ) -> DeviceTensor:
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
        return self._models.hold(
            self._settings.gatherer, {**NOTHING_TO_GATHER, **inputs, "index": np.stack(padded)}, "gathered"
        )

    @property
    def _length(self) -> int:
        return int(self._past.shape[2] + self._recent.shape[2])

    def _empty(self, rows: int) -> Array:
        return np.empty([rows, self._settings.heads, 0, self._settings.width], np.float32)
