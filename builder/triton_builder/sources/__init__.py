"""Where models come from, and the eager PyTorch reference that each one gives."""
