"""Chooses the sizes and values that a model is checked on, and gets PyTorch's answers to them."""
