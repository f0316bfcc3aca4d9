"""Drafts the spec that `triton-builder init` writes for a model."""
