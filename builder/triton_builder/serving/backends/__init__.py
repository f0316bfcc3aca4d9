"""The embedded server's back ends, which run inside Triton's Python stub.

They bind tensors and refuse models as NVIDIA's native ones do. A lenient stand-in would make validation a lie.
They import nothing else of this package: the slim image has none of its other dependencies.
"""

BACKENDS = {"pytorch": "torchscript", "onnxruntime": "onnx", "torch_aoti": "aoti"}  # Triton's name -> module here
