"""Decodes an image file, and runs the model's own image processor on it."""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageFile, ImageOps

from .folder import load_image_processor, load_settings
from .interfaces import Array, Arrays, BadRequest, OutsideDims, Row
from .request import Usage
from .rows import file_in

MAX_PIXELS = 25_000_000
STRIP_ROWS = 64  # are converted at once; the whole image would be copied three times
# A processor that keeps the aspect ratio would enlarge a thinner image beyond any memory.
MAX_ASPECT_RATIO = 200
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")  # not all of Pillow's, one of which starts Ghostscript
# An image of 16 bits that stays below this, once it has 8, is probably one of 14 bits or fewer.
DIMMEST = 64
AMBIGUOUS = "so its scale is ambiguous; save it with 8 bits a channel"


@dataclass(frozen=True)
class ImageSettings:
    heights: list[int]  # the least that the model takes, the greatest, and the step between
    widths: list[int]
    timm: dict[str, Any] | None  # timm's data config, since its own processor needs torch


class Reader:
    def __init__(self, folder: Path) -> None:
        self._settings = load_settings(folder, ImageSettings)
        self._processor: Any = None if self._settings.timm else load_image_processor(folder)

    def read(self, row: Row, usage: Usage) -> Iterator[Arrays]:
        yield self._features(decoded_image(file_in(row, "image")))

    def _features(self, pixels: Array) -> Arrays:
        own_height, own_width, _ = pixels.shape
        if self._settings.timm:
            features = {"pixel_values": _as_timm_does(Image.fromarray(pixels), self._settings.timm)}
        else:
            try:
                made = self._processor(images=[pixels], input_data_format="channels_last", return_tensors="np")
            except ValueError as error:  # as for a strip, of which nothing is left
                raise OutsideDims(f"an image of {own_width} x {own_height} cannot be resized: {error}") from None
            features = {name: made[name][0] for name in ("pixel_values", "pixel_mask") if name in made}
        height, width = features["pixel_values"].shape[-2:]
        _require_within("height", height, *self._settings.heights)
        _require_within("width", width, *self._settings.widths)
        return features | {"image_size": np.array([own_width, own_height])}


def decoded_image(content: bytes) -> Array:
    """Returns the upright image as [height, width, RGB]."""
    try:
        image = Image.open(io.BytesIO(content), formats=FORMATS)
        _require_sound_size(*image.size)
        return _in_rgb(image)
    except Image.UnidentifiedImageError:
        raise BadRequest(f"image is not one of {', '.join(FORMATS)}") from None
    except Image.DecompressionBombError:
        raise BadRequest(f"image has more pixels than the limit, {MAX_PIXELS}") from None
    except (OSError, ValueError, SyntaxError) as error:
        raise BadRequest(f"image is damaged: {error}") from None


def _in_rgb(image: ImageFile.ImageFile) -> Array:
    if image.mode in ("F", "I"):
        numbers = "floating-point numbers" if image.mode == "F" else "signed or 32-bit integers"
        raise BadRequest(f"image holds {numbers}, {AMBIGUOUS}")
    # Pillow keeps only the high byte of a colour, so only the file's own layout tells, and only until it is loaded.
    has_16_bits = image.mode.startswith("I;16") or bool(re.search(";16[BLN]", str(image.tile)))
    ImageOps.exif_transpose(image, in_place=True)
    pixels = np.empty([image.height, image.width, 3], np.uint8)
    for top in range(0, image.height, STRIP_ROWS):
        strip = image.crop((0, top, image.width, min(top + STRIP_ROWS, image.height)))
        if strip.mode.startswith("I;16"):  # Pillow would clip it to white
            strip = Image.fromarray((np.asarray(strip) >> 8).astype(np.uint8))
        pixels[top : top + STRIP_ROWS] = np.asarray(strip.convert("RGB"))
    if has_16_bits and pixels.max() < DIMMEST:
        raise BadRequest(f"image has 16 bits a channel and uses less than a quarter of their range, {AMBIGUOUS}")
    return pixels


def _require_sound_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise BadRequest(f"image has {width} x {height} pixels, and the limit is {MAX_PIXELS} in all")
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise BadRequest(f"image has {width} x {height} pixels, so one side is over {MAX_ASPECT_RATIO} times the other")


def _require_within(side: str, size: int, least: int, greatest: int, step: int) -> None:
    if size not in range(least, greatest + 1, step):
        steps = f" in steps of {step}" if step > 1 else ""
        raise OutsideDims(f"image is resized to a {side} of {size}, and this model takes {least} to {greatest}{steps}")


def _as_timm_does(image: Image.Image, config: dict[str, Any]) -> Array:
    """Resizes, crops the centre and normalises, as timm's transform for evaluation."""
    _, height, width = config["input_size"]
    scaled_width, scaled_height = (int(side / config["crop_pct"]) for side in (width, height))
    if config["crop_mode"] != "squash":
        scaled_width, scaled_height = (int(scaled_height * side / min(image.size)) for side in image.size)
    resized = image.resize((scaled_width, scaled_height), Image.Resampling[config["interpolation"].upper()])
    left = round((scaled_width - width) / 2)
    top = round((scaled_height - height) / 2)
    pixels = np.asarray(resized.crop((left, top, left + width, top + height))) / 255
    return np.asarray((pixels - config["mean"]) / config["std"], np.float32).transpose(2, 0, 1)
