import shutil

import pytest

from helpers import ROOT


@pytest.fixture(scope="module")
def example(request, tmp_path_factory):
    """A copy of the example that the test module is named after."""
    name = request.path.stem.removeprefix("test_")
    ignored = shutil.ignore_patterns("model_repository", "models", "checkpoints", ".*")
    return shutil.copytree(ROOT / "examples" / name, tmp_path_factory.mktemp(name) / name, ignore=ignored)
