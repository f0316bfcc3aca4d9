import gc
import os

from triton_builder.system.processes import collect_garbage_rarely


def main() -> None:
    collect_garbage_rarely()  # ahead of the imports, which are most of a build with nothing to do
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")  # looking for them reads every installed package's metadata
    from triton_builder.cli import run

    try:
        run()
    finally:
        gc.freeze()  # or the interpreter would walk every object once more as it exits


if __name__ == "__main__":
    main()
