"""Studies traces of a model, to find the Python values that an export would freeze."""
