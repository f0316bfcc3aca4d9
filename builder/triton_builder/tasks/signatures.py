"""The tensors of each task, and the packages that it needs in the server."""

from typing import Any

from triton_builder.core.contract import BATCH, Contract, Dim, Tensor
from triton_builder.spec.project import Project

MOST_ROWS = 256  # in one request; they take their turns in the batch of the model inside
PACKAGES = {"text": ["tokenizers>=0.20"], "image": ["pillow>=10"], "audio": ["soundfile>=0.12", "soxr>=0.3"]}


def server_packages(project: Project, task: str) -> list[str]:
    own = PACKAGES[project.modality_of(task)]
    if not project.decodes(task):
        return own
    return list(dict.fromkeys(["jinja2>=3.1", *PACKAGES["text"], *own]))


def _tensors(dtype: Any, *names: str, optional: bool = False) -> list[Tensor]:
    return [Tensor(name=name, dtype=dtype, shape=(BATCH, 1), optional=optional) for name in names]


def _contract(inputs: list[Tensor], outputs: list[Tensor]) -> Contract:
    return Contract(dims={BATCH: Dim(min=1, opt=1, max=MOST_ROWS)}, inputs=tuple(inputs), outputs=tuple(outputs))


def unary_contract(kind: str, modality: str, width: int) -> Contract:
    """`width` is that of the model's output."""
    inputs = _tensors("string", *(["query"] if kind == "rerank" else []), modality)
    inputs += _tensors("string", "prompt_name", optional=True) if kind == "embed" else []
    vector, text = UNARY_OUTPUTS[kind]
    outputs = [Tensor(name=vector, dtype="float32", shape=(BATCH, width))] if vector else []
    return _contract(inputs, outputs + (_tensors("string", text) if text else []))


UNARY_OUTPUTS = {
    "embed": ("embedding", ""),
    "rerank": ("score", ""),
    "classify": ("scores", "label"),
    "transcribe": ("", "text"),
}
_PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty")
_SWITCHES = ("stream", "chat", "exclude_input_in_output", "return_num_input_tokens", "return_num_output_tokens")
DECODING = {
    # The names and dtypes are those of TensorRT-LLM's models, which Triton's OpenAI front end and genai-perf send.
    "generate": _contract(
        [
            *_tensors("string", "text_input"),
            *_tensors("int32", "max_tokens", "min_tokens", "min_length", "top_k", optional=True),
            *_tensors("float32", "temperature", "top_p", *_PENALTIES, optional=True),
            *_tensors("uint64", "seed", optional=True),
            *_tensors("bool", *_SWITCHES, optional=True),
            *_tensors("string", "system_prompt", optional=True),
            Tensor(name="stop_words", dtype="string", shape=(BATCH, "stop_words"), optional=True),
        ],
        [*_tensors("string", "text_output"), *_tensors("int32", "num_input_tokens", "num_output_tokens")],
    ),
    "transcribe": _contract(
        [*_tensors("string", "audio"), *_tensors("string", "language", optional=True)], _tensors("string", "text")
    ),
}
