"""The model repository: configs, manifests, and atomic replacement of a model."""
