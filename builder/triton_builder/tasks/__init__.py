"""Tasks: served models that take a text or an audio file, and wrap the tensor models that do the work."""
