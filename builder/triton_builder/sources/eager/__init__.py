"""The user's model in eager PyTorch: the truth that every artifact is compared with."""
