import pytest

import triton_builder
from helpers import CODEC_MODELS, save_weights, write_spec


@pytest.fixture(scope="session")
def releases(tmp_path_factory):
    """Two repositories of one pipeline, each with its module. Only the weights differ."""
    models = {name: model | {"format": "onnx"} for name, model in CODEC_MODELS.items()}
    models["alone"] = models["encoder"]
    spec = write_spec(tmp_path_factory.mktemp("releases"), "Codec", models, ensembles={"both": ["encoder", "decoder"]})
    found = []
    for seed in (1, 2):
        module = save_weights(spec.parent, "Codec", seed)
        found.append((triton_builder.build(spec, server="none", repository=spec.parent / str(seed)).repository, module))
    return found
