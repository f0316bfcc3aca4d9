"""Compares two versions of a model: their contracts, and their answers to the same requests."""
