"""The edit-and-build loop, against a script that exports and checks nothing."""

import itertools
import shutil
import sys
from pathlib import Path

import huggingface_hub

from common import (
    BUILDER,
    MINILM,
    Cost,
    cost_of,
    interleaved,
    judge,
    minilm_spec,
    parse_options,
    seconds_and_megabytes,
    workspace,
)

BARE = [sys.executable, Path(__file__).resolve().with_name("bare_export.py"), MINILM]
BUILD = [*BUILDER, "build", "--server", "none"]
BUILD_PINNED = [*BUILD, "pinned.yaml", "--repository", "pinned"]


def main() -> bool:
    options, delays = parse_options(__doc__), itertools.count(200)
    with workspace() as folder:
        minilm_spec(folder / "builder.yaml", options.target)
        minilm_spec(folder / "pinned.yaml", options.target, str(huggingface_hub.model_info(MINILM).sha))
        (folder / "bare").mkdir()
        cost_of(BUILD, folder)  # downloads the model
        cost_of(BUILD_PINNED, folder)

        def cold() -> Cost:
            for made in ("cache/artifacts", "cache/models", "model_repository"):
                shutil.rmtree(folder / made)
            (folder / "cache/digests.json").unlink()
            return cost_of(BUILD, folder)

        def changed() -> Cost:
            entries = sorted(folder.glob("cache/models/*/*"))
            cost = cost_of([*BUILD, f"models.minilm.batching.max_queue_delay_us={next(delays)}"], folder)
            assert sorted(folder.glob("cache/models/*/*")) == entries, "it exported again"
            return cost

        runs = {
            "bare": lambda: cost_of(BARE, folder / "bare"),
            "cold": cold,
            "unchanged": lambda: cost_of(BUILD, folder),
            "pinned": lambda: cost_of(BUILD_PINNED, folder),
            "config": changed,
        }
        seconds, megabytes = seconds_and_megabytes(interleaved(runs, options.repeats))
    verdicts = [
        judge("cold build", seconds["cold"], seconds["bare"], "s", 0, 1.6),
        judge("its peak memory", megabytes["cold"], megabytes["bare"], "MB", 0, 1.2),
        judge("unchanged, following a branch", seconds["unchanged"], seconds["bare"], "s", 0, 0.15),
        judge("unchanged, pinned to a commit", seconds["pinned"], seconds["bare"], "s", 0, 0.15),
        judge("config-only change", seconds["config"], seconds["bare"], "s", 0, 0.1),
    ]
    return all(verdicts)


if __name__ == "__main__":
    sys.exit(not main())
