"""The default job with an empty build cache, against an earlier commit's. It needs this repository's history."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from common import BUILDER, cost_of, judge, parse_options, workspace

EARLIER = "f96ac91"
ROOT = Path(__file__).resolve().parents[1]


def main() -> bool:
    options, seconds = parse_options(__doc__), {}
    with workspace() as folder:
        for commit in ("HEAD", EARLIER):
            (tree := folder / commit).mkdir()
            archive = subprocess.check_output(["git", "archive", commit, "builder", "builder.yaml"], cwd=ROOT)
            subprocess.run(["tar", "x"], input=archive, cwd=tree, check=True)
            subprocess.run([sys.executable, "-m", "compileall", "-q", "builder"], cwd=tree, check=True)
            os.environ["PYTHONPATH"] = str(tree / "builder")
            if commit == "HEAD":
                cost_of([*BUILDER, "fetch"], tree)
            shutil.rmtree(folder / "cache/hints", ignore_errors=True)
            seconds[commit] = [cost_of([*BUILDER, "build", "--no-cache", "--target", options.target], tree).seconds]
    return judge(f"the default job against {EARLIER}", seconds["HEAD"], seconds[EARLIER], "s", 0, 0.5)


if __name__ == "__main__":
    sys.exit(not main())
