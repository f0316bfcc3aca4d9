"""Writes the embedded server's back ends, and adapts a repository's configs to them."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from triton_builder.serving.backends import BACKENDS

SLIM_IMAGE = "TRITON_BUILDER_EMBEDDED=1"  # an environment variable that marks the slim image
# The last field of an instance group, so that no `kind` follows it and the kind is KIND_AUTO.
PREFERRED_GPU = re.compile(rb"(?m)^  gpus: \[\d+\]\n(?=\})")


def write_backends(folder: Path) -> None:
    for name, module in BACKENDS.items():
        (folder / name).mkdir()
        (folder / name / "model.py").write_text(
            f"from triton_builder.serving.backends.{module} import TritonPythonModel\n"
        )


def adapted_configs(repository: Path) -> dict[str, bytes]:
    """Returns, by model, the configs that this server needs in another form.

    It is older than some platforms, and refuses those for a back end that it knows. It takes any platform for a
    back end that it does not know, so such a platform is served by a back end of the same name.
    It also has no GPU, and Triton refuses an instance on the CPU that names one.
    """
    adapted = {}
    for file in repository.glob("*/config.pbtxt"):
        text = original = file.read_bytes()
        for name in BACKENDS:
            if re.search(rb'^platform: "%s"$' % name.encode(), text, re.MULTILINE):
                text = re.sub(rb'(?m)^backend: ".*"$', b'backend: "%s"' % name.encode(), text)
        text = PREFERRED_GPU.sub(b"", text)
        if text != original:
            adapted[file.parent.name] = text
    return adapted


def configs_for_image(image_config: Mapping[str, Any], repository: Path) -> dict[str, bytes]:
    return adapted_configs(repository) if SLIM_IMAGE in (image_config.get("Env") or ()) else {}
