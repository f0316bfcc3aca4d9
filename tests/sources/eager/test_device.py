"""What happens on a GPU, with CUDA's calls replaced: tests/test_gpu.py has the real ones."""

import pytest
import torch

import zoo
from helpers import export, locate, write_spec
from triton_builder import BuilderError
from triton_builder.sources.exported.model import load_program
from triton_builder.system.containers.lease import gpu_request
from triton_builder.system.hardware import visible_gpus


def test_a_torchscript_files_constants_go_onto_the_device(tmp_path):
    class Shifted(zoo.Plain):
        shift = torch.ones(8)

        def forward(self, x):
            return torch.cat([self.fc.bias, self.shift])

    torch.jit.trace(Shifted(), torch.ones(1, 8)).save(tmp_path / "net.pt")
    graph = load_program(locate(tmp_path / "net.pt"), "meta").graph
    constants = [node.output().toIValue() for node in graph.findAllNodes("prim::Constant")]
    assert [one.device.type for one in constants if isinstance(one, torch.Tensor)] == ["meta"]


def test_no_other_route_is_tried_after_a_device_side_assert(tmp_path, monkeypatch):
    def asserted(*_, **__):
        attempts.append(1)
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        raise RuntimeError("CUDA error: device-side assert triggered")

    attempts = []
    monkeypatch.setattr(torch.onnx, "export", asserted)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: (_ for _ in ()).throw(RuntimeError("CUDA error")))
    with pytest.raises(BuilderError, match=r"device-side assert(.|\n)*nothing else was tried"):
        export(write_spec(tmp_path, models={"m": {"format": "onnx"}}))
    assert attempts == [1]


def test_cached_memory_is_released_before_tensorrt_builds(tmp_path, monkeypatch):
    def release():
        released.append(1)

    released = []
    monkeypatch.setattr("triton_builder.formats.tensorrt.builder.release_gpu_memory", release)
    export(write_spec(tmp_path, models={"m": {"format": "tensorrt"}}))
    assert released == [1]


@pytest.mark.parametrize(
    ("listed", "docker", "podman"),
    [
        (None, [], ["all"]),
        ("MIG-b,MIG-a", ["MIG-b", "MIG-a"], ["MIG-b", "MIG-a"]),
        ("MIG-a, -1, 2", ["MIG-a"], ["MIG-a"]),
    ],
)
def test_a_container_gets_only_the_visible_gpus(monkeypatch, listed, docker, podman):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if listed:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    request = gpu_request(visible_gpus(), is_podman=False)
    assert (request.device_ids, request.count) == (docker, 0 if docker else -1)
    assert gpu_request(visible_gpus(), is_podman=True).device_ids == [f"nvidia.com/gpu={name}" for name in podman]
