"""Drafts the spec that rebuilds a hand-written repository, with its names, tensors and settings."""
