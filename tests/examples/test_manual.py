from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import triton_builder
from helpers import ask, write_files_of

pytestmark = pytest.mark.examples


def test_the_manuals_optional_mask(tmp_path):
    write_files_of("docs/optional-inputs-and-padding.md", tmp_path)
    report = triton_builder.build(tmp_path / "builder.yaml", target="cpu", server="embedded")
    ids = torch.tensor([[101, 7592, 102]])
    with triton_builder.serve(report.repository, server="embedded") as server:
        (got,) = ask(server, "embedder", "embedding", input_ids=ids)
        (want,) = ask(server, "embedder.onnx", "embedding", input_ids=ids, attention_mask=torch.ones_like(ids))
    assert torch.equal(got, want)


def test_the_manuals_python_model_merges_ids_of_any_length(tmp_path):
    write_files_of("docs/pipelines.md", tmp_path)
    report = triton_builder.build(tmp_path / "builder.yaml", target="cpu", server="embedded")
    each = [torch.randint(30000, [1, length]) for length in range(2, 40, 3)]
    with triton_builder.serve(report.repository, server="embedded") as server, ThreadPoolExecutor(8) as pool:
        for ids, (got,) in zip(
            each, list(pool.map(lambda ids: ask(server, "embed_ids", "embedding", ids=ids), each)), strict=True
        ):
            (want,) = ask(server, "embedder", "embedding", input_ids=ids, attention_mask=torch.ones_like(ids))
            assert torch.allclose(got, want, atol=1e-5)
