"""What those who start the API need to know of it. This works without the extra."""

import os

TASK_KIND = "triton_builder_task"  # the parameter that marks a config as a task's
MAX_BODY_BYTES = 2**25  # as for a task: see tasks/runtime/rows.py
KEY_VARIABLE = "TRITON_BUILDER_API_KEY"
REQUIREMENTS = ("fastapi>=0.115", "python-multipart>=0.0.18", "tritonclient[grpc]>=2.60", "uvicorn>=0.30")
FINISH_SECONDS = 30  # for the API's requests that are under way at a stop


def key_from_environment() -> str | None:
    return os.environ.get(KEY_VARIABLE, "").strip() or None
