"""The build cache. An entry is found by its key, and is valid while the facts recorded in its build are unchanged."""
