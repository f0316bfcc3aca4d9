"""The build cache. An entry is found by its key, and holds while the facts seen during its build still do."""
