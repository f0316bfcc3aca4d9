import numpy as np
import pytest

import triton_builder
from helpers import ask, write_files_of

pytestmark = pytest.mark.examples


def test_the_manuals_pipeline_embeds_text_of_any_length(tmp_path):
    write_files_of("docs/pipelines.md", tmp_path)
    report = triton_builder.build(tmp_path / "builder.yaml", target="cpu", server="embedded")
    texts = np.array([b"A cat sleeps.", b"The kitten is napping.", b"tax " * 400], object)
    with triton_builder.serve(report.repository, server="embedded") as server:
        ((cat, kitten, tax),) = ask(server, "embed_text", "embedding", text=texts)
    assert cat @ kitten > 0.5 > cat @ tax
