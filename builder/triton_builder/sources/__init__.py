"""Loads models from their sources, and runs them in eager PyTorch as the reference."""
