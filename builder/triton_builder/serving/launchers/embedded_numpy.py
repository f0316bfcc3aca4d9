"""Gives users' Python models NumPy 1 on the embedded server, as NVIDIA's images do.

Under NumPy 2 this server's pb_utils makes empty tensors, with no error. Our own back ends avoid it through DLPack.
"""

import site
import sys
import venv
from pathlib import Path

from triton_builder.serving.launchers.embedded_install import PYTHON, home
from triton_builder.system.pip import install_apart
from triton_builder.system.processes import import_path

REQUIREMENT = "numpy==1.26.4"
IS_AVAILABLE = PYTHON in ("3.11", "3.12")
# The last argument of a model's process is DEFAULT, unless it runs one of our back ends.
IS_MODEL = "__import__('pathlib').Path('/proc/self/cmdline').read_bytes().endswith(b'DEFAULT\\0')"
# This is a line of a .pth file, so it runs before the model's `import numpy`. It also turns off bytecode, which
# would be written into the repository.
SWITCH = f"import sys; {IS_MODEL} and (sys.path.insert(0, {{folder!a}}), setattr(sys, 'dont_write_bytecode', True))\n"


def install(cache: Path) -> Path:
    return install_apart(REQUIREMENT, home(cache) / "numpy1")


def make_environment(folder: Path, cache: Path) -> Path:
    """Creates a venv with this environment's packages and the NumPy 1 switch, and returns its bin folder."""
    venv.create(folder, symlinks=True)
    own = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]
    inherit = f"import site; list(map(site.addsitedir, {own!a}))\n"
    switch = SWITCH.format(folder=str(install(cache)))
    # The stub ignores PYTHONPATH, and a model must find the packages that it was checked with.
    inherit += f"import sys; sys.path += {import_path()!a} if {IS_MODEL} else []\n"
    (folder / f"lib/python{PYTHON}/site-packages/triton-builder.pth").write_text(switch + inherit)
    return folder / "bin"


if __name__ == "__main__" and IS_AVAILABLE:  # for docker/slim.Dockerfile
    Path(site.getsitepackages()[0], "numpy1.pth").write_text(SWITCH.format(folder=str(install(Path(sys.argv[1])))))
