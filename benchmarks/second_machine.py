"""A build with an empty cache at another path, after a first machine has filled the shared cache."""

import os
import shutil
import sys
from pathlib import Path

from common import BUILDER, Cost, cost_of, interleaved, judge, minilm_spec, parse_options, workspace
from triton_builder.system.cache.shared import URL

BUILD = [*BUILDER, "build", "--server=none"]


def build_on_new_machine(folder: Path, target: str, **environment: str) -> Cost:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    minilm_spec(folder / "builder.yaml", target)
    settings = [f"{name}={value}" for name, value in {"TRITON_BUILDER_CACHE": folder / "cache", **environment}.items()]
    return cost_of(["env", *settings, *BUILD], folder)


def main() -> bool:
    options = parse_options(__doc__)
    with workspace() as folder:
        os.environ[URL] = str(folder / "shared")
        # With no torch to import, no factory can be called.
        (folder / "no_torch").mkdir()
        (folder / "no_torch/sitecustomize.py").write_text("import sys\nsys.modules['torch'] = None\n")

        def first() -> float:
            shutil.rmtree(folder / "shared", ignore_errors=True)
            return build_on_new_machine(folder / "first", options.target).seconds

        def second() -> float:
            without = {"PYTHONPATH": str(folder / "no_torch"), "HF_HUB_CACHE": str(folder / "second/hub")}
            return build_on_new_machine(folder / "second", options.target, **without).seconds

        first()  # downloads the model, which the cold builds then have and the second machine never gets
        seconds = interleaved({"first": first, "second": second}, options.repeats)
    return judge("a second machine's build", seconds["second"], seconds["first"], "s", 0, 0.15)


if __name__ == "__main__":
    sys.exit(not main())
