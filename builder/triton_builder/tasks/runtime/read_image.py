"""Decodes an image file, and resizes, crops and normalises it."""

import io
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from .interfaces import Array, Arrays, BadRequest, Settings
from .uploads import file_in

MOST_BYTES, MOST_PIXELS = 2**26, 2**26
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")  # not all of Pillow's, one of which starts Ghostscript


class Reader:
    def __init__(self, folder: Path, settings: Settings) -> None:
        self._settings = settings

    def read(self, row: Mapping[str, bytes]) -> list[Arrays]:
        return [{"pixel_values": pixel_values(_decoded(file_in("image", row["image"], MOST_BYTES)), self._settings)}]


def _decoded(content: bytes) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(content), formats=FORMATS)
        _require_within_limit(image.size, "has")
        upright = ImageOps.exif_transpose(image)
        if upright.mode.startswith("I;16"):  # Pillow would clip it to white
            upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
        return upright.convert("RGB")
    except Image.UnidentifiedImageError:
        raise BadRequest(f"image is not one of {', '.join(FORMATS)}") from None
    except Image.DecompressionBombError:
        raise BadRequest(f"image has more pixels than the limit, {MOST_PIXELS}") from None
    except (OSError, ValueError, SyntaxError) as error:
        raise BadRequest(f"image is damaged: {error}") from None


def pixel_values(image: Image.Image, recipe: Settings) -> Array:
    """`resize` is a height and a width, or the length of the shorter edge. The centre is then cropped to `size`."""
    if isinstance(edge := recipe["resize"], int):
        width, height = (int(edge * side / min(image.size)) for side in image.size)
    else:
        height, width = edge
    _require_within_limit((width, height), "would be resized to")
    margins = [(own - kept) / 2 for own, kept in zip((height, width), recipe["size"], strict=True)]
    top, left = (round(margin) if recipe["rounds"] else int(margin) for margin in margins)
    box = left, top, left + recipe["size"][1], top + recipe["size"][0]
    channels = np.asarray(image.resize((width, height), recipe["resample"]).crop(box)).transpose(2, 0, 1)
    scale, offset = (np.array(recipe[key], np.float32)[:, None, None] for key in ("scale", "offset"))
    return np.asarray(channels[recipe["channels"]] * scale + offset, np.float32)


def _require_within_limit(size: tuple[int, int], verb: str) -> None:
    if size[0] * size[1] > MOST_PIXELS:
        raise BadRequest(f"image {verb} {size[0]} x {size[1]} pixels, and the limit is {MOST_PIXELS} in all")
