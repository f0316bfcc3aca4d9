"""Launching Triton, talking to it, and checking what it answers."""
