"""The first spec for a model, as `triton-builder init` writes it."""
