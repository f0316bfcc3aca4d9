"""The command of a container that serves tasks: it runs Triton and the API, and stops them without loss.

    python3 with_triton.py tritonserver --model-repository=/models

It is a script, so it imports nothing of its package.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

API_PORT, GRPC_URL = 9000, "127.0.0.1:8001"
DRAIN_VARIABLE, DRAIN_FILE = "TRITON_BUILDER_DRAIN", "/dev/shm/triton-builder-drain"
DRAIN_SECONDS = 30
# Once Triton has SIGTERM, a task can no longer call its model, so this goes first. A task refuses new requests when
# the file is not empty, and locks it for each one under way: see tasks/runtime/admission.py.
DRAIN = ["sh", "-c", f'echo stop > "${DRAIN_VARIABLE}" && flock -w {DRAIN_SECONDS} "${DRAIN_VARIABLE}" true']


def main(triton_command: list[str]) -> int:
    stopping = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stopping.set())
    os.environ[DRAIN_VARIABLE] = DRAIN_FILE
    Path(DRAIN_FILE).write_bytes(b"")  # a pod's /dev/shm outlives a restart of its container
    # In sessions of their own, so that Ctrl-C at a terminal reaches only this process.
    triton = subprocess.Popen(triton_command, start_new_session=True)
    api = _start_api()
    while triton.poll() is None and api.poll() is None and not stopping.wait(0.2):
        pass
    api.terminate()
    api.wait()
    subprocess.run(DRAIN, check=False)
    triton.terminate()
    triton.wait()
    return 0 if stopping.is_set() else 1


def _start_api() -> subprocess.Popen[bytes]:
    package = Path(__file__).parent
    with socket.create_server(("0.0.0.0", API_PORT)) as listener:
        command = [sys.executable, "-m", package.name, GRPC_URL, str(listener.fileno())]
        return subprocess.Popen(command, cwd=package.parent, pass_fds=[listener.fileno()], start_new_session=True)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
