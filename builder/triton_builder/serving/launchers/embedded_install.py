"""Unpacks the tritonserver from NVIDIA's `nvidia-pytriton` wheel into the cache.

The wheel pins NumPy 1, so it cannot be a dependency. Only its native files are used.
"""

import os
import platform
import shutil
import sys
import sysconfig
import tempfile
import zipfile
from pathlib import Path

from triton_builder.core.errors import MachineError
from triton_builder.serving.launchers.embedded_backends import write_backends
from triton_builder.system.digests import digest_file
from triton_builder.system.pip import download_wheel

TRITON_VERSION = "2.51.0"
REQUIREMENT = "nvidia-pytriton==0.7.0"
WHEEL_SHA256 = {
    "x86_64": "21f063ff93bb426d0c06b7a55e7eb9efcfe62c0dddd9a908e9877e18710128df",
    "aarch64": "f99e07ee56fe065337453956afba17d2673e02ec6a632c3de26ce6e7b32a0898",
}
SERVER, LIBRARIES = "pytriton/tritonserver", "nvidia_pytriton.libs"
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
REVISION = 2  # of what `install` makes of the wheel, so that a cache never serves an older form
FORM_TYPE = b"application/x-www-form-urlencoded\0"
INSTEAD = "Use --server docker, or build with --server none to publish models that are checked but not served."
OTHER_PYTHON = (
    "Install triton-builder under Python 3.12. In its checkout, `make install` finds or downloads that Python, and so "
    "does: uv tool install --python 3.12 '.[huggingface,s3]'. Or use --server docker."
)


def home(cache: Path) -> Path:
    return cache / "server" / f"triton-{TRITON_VERSION}-{platform.machine()}-python{PYTHON}-r{REVISION}"


def find_libpython() -> Path | None:
    folders = [sysconfig.get_config_var("LIBDIR"), Path(sys.base_prefix, "lib")]
    folders.append(Path(sys.base_prefix, "lib", sysconfig.get_config_var("MULTIARCH") or ""))
    return next(
        (path for folder in folders if folder and (path := Path(folder, f"libpython{PYTHON}.so.1.0")).exists()), None
    )


def require_support() -> None:
    system, machine, (libc, version) = platform.system(), platform.machine(), platform.libc_ver()
    fix = INSTEAD
    if system != "Linux" or machine not in WHEEL_SHA256:
        lack = f"Linux on x86-64 or Arm, and this is {system} on {machine}"
    elif libc != "glibc" or tuple(map(int, version.split(".")[:2])) < (2, 35):
        lack = f"glibc 2.35 or newer, and this machine has {f'{libc} {version}' if libc else 'another C library'}"
    elif PYTHON not in ("3.11", "3.12", "3.13"):
        lack, fix = f"Python 3.11 to 3.13, and this is {PYTHON}", OTHER_PYTHON
    elif find_libpython() is None:
        lack, fix = f"libpython{PYTHON}.so.1.0", f"Install it (apt install libpython{PYTHON}), or: {INSTEAD}"
    elif os.path.realpath(Path(sys.executable).with_name("python3")) != os.path.realpath(sys.executable):
        lack, fix = f"a python3 beside {sys.executable}", f"Install into a virtual environment, or: {INSTEAD}"
    else:
        return
    raise MachineError(f"the embedded Triton needs {lack}", fix)


def install(cache: Path) -> None:
    require_support()
    target = home(cache)
    if target.exists():
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        unpacked = Path(scratch, "unpacked")
        with zipfile.ZipFile(_download(Path(scratch))) as wheel:
            wheel.extractall(unpacked, [name for name in wheel.namelist() if name.startswith((SERVER, LIBRARIES))])
        _turn_off_form_parsing(unpacked / SERVER / "bin/tritonserver")
        _add_backends(unpacked / SERVER)
        try:
            unpacked.rename(target)
        except OSError:
            if not target.exists():  # otherwise another process installed it first
                raise


def _download(folder: Path) -> Path:
    wheel = download_wheel(REQUIREMENT, folder)
    if digest_file(wheel) != WHEEL_SHA256[platform.machine()]:
        raise MachineError(f"{wheel.name} is not the file that NVIDIA published", "Check the index that pip uses.")
    return wheel


def _turn_off_form_parsing(program: Path) -> None:
    """Keeps a large request from overflowing the server's stack.

    Its HTTP library, libevhtp, copies a body of the type that `curl -d` declares onto the stack twice, to parse it as
    a form. Triton never reads that form. The library has no setting for this, so the type that it looks for is replaced
    by line breaks, which no header can hold.
    """
    never_sent = b"\n" * (len(FORM_TYPE) - 1) + b"\0"
    program.write_bytes(program.read_bytes().replace(FORM_TYPE, never_sent))


def _add_backends(server: Path) -> None:
    stub = shutil.move(
        server / "python_backend_stubs" / PYTHON / "triton_python_backend_stub", server / "backends/python"
    )
    shutil.rmtree(server / "python_backend_stubs")
    for program in (stub, server / "bin/tritonserver"):
        os.chmod(program, 0o755)
    write_backends(server / "backends")  # for the slim image; a launch from the cache writes its own


if __name__ == "__main__":  # for docker/slim.Dockerfile
    install(Path(sys.argv[1]))
