"""Proposes inputs for a transformers model, from its signature, its config and its processor."""

import fnmatch
import inspect
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import PIL.Image

from triton_builder.sources.drafting.draft import Noted
from triton_builder.sources.huggingface.files import FIRST_MODULE_CONFIG
from triton_builder.sources.huggingface.processors import Processors

USUAL_TOKENS = 512  # of a model that states no limit
MOST_TOKENS = 8192  # checking more takes too long; it is also the budget of a batch
UNLIMITED = 10**6  # a tokenizer without a limit gives a huge number
MOST_FRAMES, MOST_SECONDS = 3000, 30
IMAGE_SIZES = (224, 256, 384, 512, 640)
PHOTO_SIZES = ((640, 480), (480, 640), (1280, 720), (720, 1280), (517, 333))
SMALLEST_IMAGE, LARGE_IMAGE = 128, 512 * 512


@dataclass(frozen=True)
class Layout:
    inputs: dict[str, Noted]
    dims: dict[str, dict[str, int]] = field(default_factory=dict)
    most_rows: int = 8  # fewer for large inputs

    def __or__(self, other: "Layout") -> "Layout":
        return Layout(self.inputs | other.inputs, self.dims | other.dims, min(self.most_rows, other.most_rows))


def layouts(method: Any, main: str, config: Any, files: Processors) -> Iterator[Layout]:
    """Yields the likeliest first: every kind of input that the method takes, and then its main one alone."""
    takes = inspect.signature(method).parameters
    kinds = [name for name in PROPOSERS if name in takes]
    for names in dict.fromkeys([tuple(kinds), *([(main,)] if main in kinds else [])]):
        choices = [list(PROPOSERS[name](name, takes, _part(config, name), files)) for name in names]
        for first, *others in itertools.product(*choices) if names else ():
            for other in others:
                first |= other
            yield first


def _part(config: Any, name: str) -> Any:
    """Returns the config of the half of a model that takes this input."""
    half = "text" if name == "input_ids" else "vision" if name.startswith("pixel") else "audio"
    parts = (getattr(config, key, None) for key in (f"{half}_config", "encoder_config", "encoder"))
    return next((part for part in parts if hasattr(part, "to_dict")), config)


def _floats(name: str, shape: Sequence[object], comment: str, **more: Any) -> dict[str, Noted]:
    return {name: Noted({"dtype": "float32", "shape": ["batch", *shape], **more}, comment)}


def _mask(dim: str) -> dict[str, Noted]:
    return {
        "attention_mask": Noted(
            {"dtype": "int64", "shape": ["batch", dim], "mask": "attention"}, "examples are ones, then padding"
        )
    }


def drafted_length(own: int | None, usual: int) -> int:
    """Returns the max of a dim of tokens, given the model's own limit."""
    return min(own or usual, MOST_TOKENS)


def token_limit(config: Any, files: Processors) -> int | None:
    """Returns the most tokens that a model takes, or at which sentence-transformers cuts its texts."""
    positions = getattr(config, "max_position_embeddings", None)
    first_module = [files.read(name) for name in fnmatch.filter(files.files, FIRST_MODULE_CONFIG)]
    cuts = [settings.get("max_seq_length") for settings in first_module]
    cuts.append(files.read("tokenizer_config.json").get("model_max_length"))
    limits = [positions, next(filter(None, cuts), None)]
    return min((int(limit) for limit in limits if limit and 0 < limit < UNLIMITED), default=None)


def _text(name: str, takes: Any, config: Any, files: Processors) -> Iterator[Layout]:
    if not hasattr(config, "vocab_size"):
        return
    ids = {"dtype": "int64", "shape": ["batch", "tokens"]}
    inputs = {name: Noted(ids | {"range": [0, config.vocab_size - 1]}, "the range is for examples: the vocabulary")}
    inputs |= _mask("tokens") if "attention_mask" in takes else {}
    if "token_type_ids" in takes and isinstance(kinds := getattr(config, "type_vocab_size", 0), int) and kinds > 1:
        inputs["token_type_ids"] = Noted(ids | {"range": [0, kinds - 1]}, "remove it to mean zeros")
    most = drafted_length(token_limit(config, files), USUAL_TOKENS)
    for length in (most, max(most - 2, 1)):  # RoBERTa's first two positions are for padding
        yield Layout(inputs, {"tokens": {"min": 1, "opt": min(32, length), "max": length}})


def _pixels(name: str, takes: Any, config: Any, files: Processors) -> Iterator[Layout]:
    channels, comment = getattr(config, "num_channels", None) or 3, "resized and normalised by the client"
    frames = getattr(config, "num_frames", None) or getattr(config, "frames_per_clip", None)
    photos = [] if frames or not files.has_processor else _processed_photos(files)
    seen = [tuple(photo["pixel_values"].shape[-2:]) for photo in photos]
    is_masked = "pixel_mask" in takes and any("pixel_mask" in one and not one["pixel_mask"].all() for one in photos)

    def image(*sides: object) -> dict[str, Noted]:
        mask = {"dtype": "int64", "shape": ["batch", *sides], "mask": "attention"}
        padded = {"pixel_mask": Noted(mask, "0 where its processor has padded the image")} if is_masked else {}
        return _floats(name, [channels, *sides], comment) | padded

    if len(set(seen)) > 1:
        step, sides = math.gcd(*itertools.chain(*seen)), list(itertools.chain(*seen))
        smallest = min(SMALLEST_IMAGE, min(sides) // 4)  # the short side of a panorama
        least = min(*sides, smallest + -smallest % step)
        dims = {
            dim: {"min": least, "opt": usual, "max": max(sides)} | ({"step": step} if step > 1 else {})
            for dim, usual in zip(("height", "width"), seen[0], strict=True)
        }
        yield Layout(image(*dims), dims, 2)
    own = getattr(config, "image_size", None) or getattr(config, "crop_size", None)
    sizes = (tuple(size) if isinstance(size, list | tuple) else (size, size) for size in (own, *IMAGE_SIZES) if size)
    for height, width in dict.fromkeys([*seen[:1], *(size[-2:] for size in sizes)]):
        if frames:
            yield Layout(_floats(name, [frames, channels, height, width], f"frames, {comment}"), most_rows=2)
        yield Layout(image(height, width), most_rows=2 if height * width > LARGE_IMAGE else 8)


def _processed_photos(files: Processors) -> list[Any]:
    """Returns what its processor makes of photographs of several shapes."""
    made = (files.image(images=PIL.Image.new("RGB", size), return_tensors="pt") for size in PHOTO_SIZES)
    return [one for one in made if "pixel_values" in one]


def _samples(name: str, takes: Any, config: Any, files: Processors) -> Iterator[Layout]:
    prepared = files.audio.to_dict() if files.has_processor else {}
    if hasattr(config, "num_mel_bins") and hasattr(config, "max_length"):
        yield Layout(_floats(name, [config.max_length, config.num_mel_bins], "filter-bank frames"), most_rows=4)
    rate = prepared.get("sampling_rate") or getattr(config, "sampling_rate", 16_000)
    dims = {"samples": {"min": rate // 10, "opt": 2 * rate, "max": MOST_SECONDS * rate}}
    mask = _mask("samples") if prepared.get("return_attention_mask") and "attention_mask" in takes else {}
    yield Layout(_floats(name, ["samples"], f"normalised audio at {rate} Hz") | mask, dims, 2)
    yield Layout(_floats(name, [getattr(config, "audio_channels", 1), "samples"], f"audio at {rate} Hz"), dims, 2)


def _features(name: str, takes: Any, config: Any, files: Processors) -> Iterator[Layout]:
    keys = ("num_mel_bins", "feature_projection_input_dim", "feature_size")
    widths = [getattr(config, key) for key in keys if hasattr(config, key)]
    widths += (
        [config.input_feat_per_channel * config.input_channels]
        if hasattr(config, "input_channels") and hasattr(config, "input_feat_per_channel")
        else []
    )
    positions = getattr(config, "max_source_positions", None)
    if positions and hasattr(config, "num_mel_bins"):
        yield Layout(
            _floats(name, [config.num_mel_bins, 2 * positions], "log-mel frames", range=[-1, 1.5]), most_rows=4
        )
    most = min(MOST_FRAMES, positions or MOST_FRAMES)
    dims, mask = (
        {"frames": {"min": 4, "opt": min(256, most), "max": most}},
        _mask("frames") if "attention_mask" in takes else {},
    )
    for width in widths:
        for shape in (["frames", width], [width, "frames"]):
            yield Layout(_floats(name, shape, "filter-bank frames") | mask, dims, 4)
    if files.has_processor:
        rate = files.audio.sampling_rate
        shape = np.shape(files.audio(np.zeros(rate, np.float32), sampling_rate=rate)[name][0])
        yield Layout(_floats(name, shape, "as its feature extractor gives them"), most_rows=4)


def _series(name: str, takes: Any, config: Any, files: Processors) -> Iterator[Layout]:
    if length := getattr(config, "context_length", None):
        channels = getattr(config, "num_input_channels", None) or getattr(config, "input_size", 1)
        yield Layout(_floats(name, [length, channels], "steps and channels"))
        yield Layout(_floats(name, [length], "steps"))


# By transformers' name for the input.
PROPOSERS = {
    "input_ids": _text,
    "pixel_values": _pixels,
    "pixel_values_videos": _pixels,
    "input_values": _samples,
    "input_features": _features,
    "past_values": _series,
}
