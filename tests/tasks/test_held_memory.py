"""Where a task's cache stays, against a stand-in for a Triton whose GPU memory may not reach the task."""

import importlib
import sys
from types import SimpleNamespace
from unittest import mock

import pytest


class Triton:
    """`failures` has the memories from which a response cannot be read."""

    TRITONSERVER_MEMORY_CPU, TRITONSERVER_MEMORY_GPU = "cpu", "gpu"
    TritonModelException = type("TritonModelException", (Exception,), {})

    def __init__(self):
        self.failures, self.asked, self.Logger = set(), [], mock.Mock()

    def PreferredMemory(self, kind, index):
        return kind

    def InferenceRequest(self, preferred_memory, **fields):
        self.asked.append(preferred_memory)
        if preferred_memory in self.failures:
            raise self.TritonModelException("Failed to open the cudaIpcHandle")
        return SimpleNamespace(exec=lambda: SimpleNamespace(has_error=lambda: False))

    def get_output_tensor_by_name(self, response, name):
        return SimpleNamespace(shape=lambda: [1])


@pytest.fixture
def triton():
    with mock.patch.dict(sys.modules, triton_python_backend_utils=(triton := Triton())):
        triton.models = importlib.import_module("triton_builder.tasks.runtime.calls").ServedModels(0, {})
        yield triton


def hold(triton, failures):
    triton.failures, triton.asked = failures, []
    triton.models.hold("encoder", {}, "states")
    return triton.asked


def test_without_cuda_ipc_it_moves_to_the_host_for_good(triton):
    assert [hold(triton, {"gpu"}), hold(triton, {"gpu"})] == [["gpu", "cpu"], ["cpu"]]
    triton.Logger.log_warn.assert_called_once()


def test_a_bad_first_request_does_not_move_it(triton):
    with pytest.raises(triton.TritonModelException):
        hold(triton, {"gpu", "cpu"})
    assert hold(triton, set()) == ["gpu"]


def test_nor_does_a_failure_once_the_gpu_has_worked(triton):
    hold(triton, set())
    with pytest.raises(triton.TritonModelException):
        hold(triton, {"gpu"})
    assert hold(triton, set()) == ["gpu"]
