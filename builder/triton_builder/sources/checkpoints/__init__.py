"""Checkpoints: each format is read as flat keys, and the module's weights are found among them. None runs code."""
