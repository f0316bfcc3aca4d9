"""Images."""

import io
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

from triton_builder.core.cases import Arrays
from triton_builder.tasks import samples
from triton_builder.tasks.folder import save_processor
from triton_builder.tasks.media.base import Medium, Samples
from triton_builder.tasks.runtime.folder import save_settings
from triton_builder.tasks.runtime.interfaces import Row
from triton_builder.tasks.runtime.read_image import ImageSettings


class Image(Medium):
    name = "image"
    features = ("pixel_values", "pixel_mask")
    example = {"image": "@your.jpg"}

    def write(self, folder: Path) -> None:
        files = self._reference.files
        heights, widths = ([dim.min, dim.max, dim.step] for dim in map(self.sizes_of, (-2, -1)))
        save_settings(folder, ImageSettings(heights, widths, files.image.data_config if files.is_timm else None))
        if not files.is_timm:
            save_processor(files.image, folder)

    def usual_samples(self) -> Samples:
        return {why: {"image": file} for why, file in samples.usual_images().items()}

    def unusual_samples(self) -> Samples:
        return {why: {"image": file} for why, file in samples.unusual_images().items()}

    def for_library(self, row: Row) -> Any:
        return PIL.Image.open(io.BytesIO(row["image"]))

    def pipeline_parts(self) -> dict[str, Any]:
        return {"image_processor": self._reference.files.image}

    def completed(self, features: Arrays) -> Arrays:
        return {"pixel_mask": np.ones(features["pixel_values"].shape[-2:], np.int64)} | features
