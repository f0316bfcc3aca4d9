"""int8 for ONNX Runtime on a CPU: weights are rounded once, and activations for each batch as it comes."""

import fnmatch
from pathlib import Path

import onnx

from triton_builder.errors import InputError, suggest


def quantize(exported: Path, keep_fp32: list[str]) -> None:
    from onnxruntime.quantization import QuantType, quantize_dynamic  # slow to import

    graph = onnx.load(exported, load_external_data=False).graph
    # The tracing exporter names a node after its module: /model/layers.0/fc/MatMul.
    owners = {node.name: ".".join(node.name.strip("/").split("/")[1:-1]) for node in graph.node}
    kept = []
    for pattern in keep_fp32:
        forms = [pattern, f"{pattern}.*"]
        found = [name for name in owners for form in forms if fnmatch.filter([name, owners[name]], form)]
        if not found:
            raise InputError(
                f"keep_fp32: no node belongs to '{pattern}'; {suggest(pattern, set(owners.values()), limit=8)}"
            )
        kept += found
    files = list(exported.parent.iterdir())
    quantized = exported.with_name("quantized.onnx")
    quantize_dynamic(
        exported,
        quantized,
        op_types_to_quantize=["MatMul"],
        per_channel=True,
        reduce_range=True,  # or CPUs without VNNI saturate, and give other answers than those with it
        weight_type=QuantType.QInt8,
        nodes_to_exclude=kept,
        use_external_data_format=True,
    )
    for file in files:
        file.unlink()
    quantized.rename(exported)
