"""Finds out why an artifact is wrong, and keeps the input that shows it."""
