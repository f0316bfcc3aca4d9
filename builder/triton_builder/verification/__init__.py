"""Chooses the inputs to check, derives a model's contract from them, and compares artifacts with PyTorch."""
