"""Images. The runtime's recipe is fitted to what the model's own processor does, whatever its class."""

import io
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
from transformers.image_utils import load_image

from triton_builder.core.cases import Array, Arrays
from triton_builder.core.errors import InputError
from triton_builder.tasks import samples
from triton_builder.tasks.modalities.base import Modality, Row
from triton_builder.tasks.runtime.read_image import pixel_values

# Their margins differ, since libraries round the position of a crop in different ways.
PROBE_SIZES = [(97 + extra, 61) for extra in range(6)] + [(50, 83), (333, 500)]
USUAL_CROP = 224 / 256
CLOSE = 1e-4
OWN_MODEL = "Remove the task. A Python model of your own can prepare the images."


class Image(Modality):
    features = ("pixel_values",)

    def write(self, folder: Path) -> dict[str, Any]:
        generator = np.random.default_rng(0)
        probes = [PIL.Image.fromarray(generator.integers(0, 256, [*size[::-1], 3], np.uint8)) for size in PROBE_SIZES]
        wanted = list(map(self._processed, probes))
        if shapes := [list(one.shape) for one in wanted if list(one.shape) != self.shape]:
            raise InputError(
                f"its image processor gives {shapes[0]}, and {self._original.task.model} takes {self.shape}", OWN_MODEL
            )
        colours, size = self._colours(), wanted[0].shape[1:]
        for resize, resample, rounds in itertools.product(self._resizes(*size), PIL.Image.Resampling, (False, True)):
            recipe = colours | {"size": size, "resize": resize, "resample": int(resample), "rounds": rounds}
            errors = (
                np.abs(pixel_values(probe, recipe) - want).max() for probe, want in zip(probes, wanted, strict=True)
            )
            if all(error <= CLOSE * np.abs(wanted[0]).max() for error in errors):
                return recipe
        kind = type(self._original.processors.image).__name__
        raise InputError(f"its {kind} does more than resize, crop the centre and normalise", OWN_MODEL)

    def samples(self) -> tuple[dict[str, Row], dict[str, Row]]:
        usual, unusual = (
            {why: {"image": file} for why, file in files.items()}
            for files in (samples.usual_images(), samples.unusual_images())
        )
        return usual, unusual

    def expected(self, row: Row) -> Arrays:
        return {"pixel_values": self._processed(load_image(PIL.Image.open(io.BytesIO(row["image"]))))[None]}

    def _processed(self, image: PIL.Image.Image) -> Array:
        return np.asarray(self._original.processors.image(images=image, return_tensors="pt")["pixel_values"][0].float())

    def _colours(self) -> dict[str, Any]:
        """Returns the source, the scale and the offset of each channel, from images of one colour."""
        black, *primaries = (
            self._processed(PIL.Image.new("RGB", (64, 64), one))[:, 0, 0] for one in ("#000", "#f00", "#0f0", "#00f")
        )
        slopes = (np.array(primaries, np.float64) - black) / 255
        channels = np.abs(slopes).argmax(0)
        return {
            "channels": channels.tolist(),
            "scale": slopes[channels, range(len(black))].tolist(),
            "offset": black.tolist(),
        }

    def _resizes(self, height: int, width: int) -> Iterator[int | list[int]]:
        """Yields the sizes before the crop that the processor's settings could mean."""
        processor = self._original.processors.image
        settings = getattr(processor, "data_config", None) or processor.to_dict()
        own = settings.get("size") or {}
        sizes = [[height, width], [own.get(key) or own.get("shortest_edge") or height for key in ("height", "width")]]
        for size, share in itertools.product(sizes, (1, settings.get("crop_pct") or 1, USUAL_CROP)):
            yield (before := [int(side / share) for side in size])
            yield before[0]
