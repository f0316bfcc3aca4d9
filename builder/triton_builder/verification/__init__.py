"""Which sizes to try, what the results say about a model, and whether an artifact gives the same ones."""
