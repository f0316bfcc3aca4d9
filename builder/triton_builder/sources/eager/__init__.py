"""Runs the user's model in eager PyTorch, as the reference that every artifact is compared with."""
