"""The jobs behind the commands. Each is a function of the same name in `triton_builder`."""
