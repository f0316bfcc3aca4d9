from triton_builder.cli import main

main()
