"""The public functions, and the layer that holds each. Importing one imports only what it needs."""

import importlib

LAYERS = {
    "bench": "performance",
    "build": "pipeline",
    "deploy": "release",
    "deployments": "release",
    "diff": "release",
    "doctor": "pipeline",
    "export": "pipeline",
    "fetch": "pipeline",
    "image": "release",
    "infer": "serving",
    "init": "pipeline",
    "inspect": "sources",
    "lint": "linting",
    "manifests": "release",
    "prune": "release",
    "report": "performance",
    "rollback": "release",
    "serve": "serving",
    "tune": "performance",
    "validate": "serving",
}


def function(name: str) -> object:
    return getattr(importlib.import_module(f"triton_builder.{LAYERS[name]}.{name}"), name)
