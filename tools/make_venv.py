"""Makes the Makefile's virtual environment, with a Python that the embedded Triton can run tasks under.

That is 3.11 or 3.12: the server hands tensors to Python models through NumPy 1, which no later Python has.
Any Python from 3.9 on runs this script, and it needs no package.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

VERSIONS = ("3.12", "3.11")  # NVIDIA's images have the first
# Exits with 0 under a Python that has one of those versions, can make an environment, and has its shared library.
PROBE = f"""
import ensurepip, glob, sys, sysconfig
version = sysconfig.get_python_version()
folders = [sysconfig.get_config_var("LIBDIR"), sys.base_prefix + "/lib", sys.base_prefix + "/lib/*-linux-gnu"]
is_shared = any(glob.glob(f"{{folder}}/libpython{{version}}.so.1.0") for folder in folders)
sys.exit(not (version in {VERSIONS} and (is_shared or sys.platform != "linux")))
"""


def fits(python: str) -> bool:
    return subprocess.run([python, "-I", "-c", PROBE], capture_output=True).returncode == 0


def installed_pythons() -> Iterator[str]:
    """Looks in every folder of PATH, since a version manager's shim may hide a Python that works."""
    yield sys.executable
    for version in VERSIONS:
        for folder in os.get_exec_path():
            if python := shutil.which(f"python{version}", path=folder):
                yield python


def downloaded_python() -> str:
    """uv keeps it in its own folder, and changes nothing else on the machine."""
    print(f"No Python {' or '.join(VERSIONS)} with venv and libpython is on PATH, so uv downloads one.", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        uv = shutil.which("uv")
        if uv is None:
            subprocess.run([sys.executable, "-m", "venv", scratch], check=True)
            subprocess.run([f"{scratch}/bin/python", "-m", "pip", "install", "--quiet", "uv"], check=True)
            uv = f"{scratch}/bin/uv"
        subprocess.run([uv, "python", "install", "--no-bin", VERSIONS[0]], check=True)
        find = [uv, "python", "find", "--managed-python", "--system", "--no-project", VERSIONS[0]]
        return subprocess.check_output(find, text=True).strip()


def main() -> None:
    folder = Path(sys.argv[1])
    if (existing := folder / "bin/python").exists():
        version = subprocess.check_output([existing, "--version"], text=True).strip()
        if not version.startswith(tuple(f"Python {one}." for one in VERSIONS)):
            sys.exit(f"error: {folder} has {version}, under which Triton runs no tasks\nfix: Delete that folder.")
        if (folder / "bin/pip").exists():
            return
    try:
        python = next(filter(fits, installed_pythons()), None) or downloaded_python()
        print(f"Making {folder} with {python}", flush=True)
        subprocess.run([python, "-m", "venv", folder], check=True)
    except subprocess.CalledProcessError:
        sys.exit(
            f"error: {folder} could not be made with Python {' or '.join(VERSIONS)}\n"
            "fix: Install one of them, or uv (https://docs.astral.sh/uv/), and run make again."
        )


if __name__ == "__main__":
    main()
