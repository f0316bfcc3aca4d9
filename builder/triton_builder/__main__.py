from triton_builder.processes import collect_garbage_rarely


def main() -> None:
    collect_garbage_rarely()  # ahead of the imports, which are most of a build with nothing to do
    from triton_builder.cli import run

    run()


if __name__ == "__main__":
    main()
