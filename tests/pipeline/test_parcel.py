"""What must not travel to a cluster."""

import pytest

from helpers import ROW, write_spec
from triton_builder import InputError
from triton_builder.formats import load_project
from triton_builder.pipeline.executors.ray.transfer import send_data
from triton_builder.system.cache.shared import SharedCache
from triton_builder.system.cache.store import Cache


def sent(spec, *overrides):
    cache = Cache(spec.parent / "cache")
    data = send_data(load_project(spec, overrides), ["m"], cache, SharedCache(str(spec.parent / "shared"), cache))
    return {path.name for path in data.in_place}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "extra").mkdir()
    for name in ("model.py", ".env", "keys"):
        (tmp_path / "extra" / name).write_text(name)
    return tmp_path


def test_the_hidden_files_of_a_python_model(folder):
    model = {"format": "python", "code": "extra", "inputs": {"x": ROW}, "outputs": {"y": ROW}}
    assert sent(write_spec(folder, models={"m": model})) == {"model.py", "keys"}


def test_credentials_in_a_folder_that_the_model_depends_on(folder):
    with pytest.raises(InputError, match="keys would travel"):
        sent(write_spec(folder), "sources.Plain.depends_on=[extra]", "sources.Plain.s3.credentials=extra/keys")
    assert not (folder / "shared").exists()
