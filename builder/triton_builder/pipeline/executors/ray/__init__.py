"""Builds for several types of GPU, on several machines."""
