"""Serves a Llama model with llama.cpp's server at Q8_0. It needs `llama-server` on PATH, and the package `gguf`."""

import contextlib
import importlib.util
import json
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import requests


def is_installed() -> bool:
    return bool(shutil.which("llama-server") and importlib.util.find_spec("gguf"))


def write_gguf(model: Any, tokenizer: Any, file: Path) -> None:
    import gguf

    config, writer = model.config, gguf.GGUFWriter(file, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(range(config.vocab_size))))
    writer.add_token_merges(list(map(" ".join, json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"])))
    writer.add_eos_token_id(tokenizer.eos_token_id)
    names, q8 = (
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers),
        gguf.GGMLQuantizationType.Q8_0,
    )
    for name, parameter in model.named_parameters():
        weight, own_name = parameter.detach().numpy(), names.get_name(name, try_suffixes=[".weight"])
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbouring channels, and transformers halves
            weight = weight.reshape(-1, 2, config.head_dim // 2, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
        if weight.ndim == 1:
            writer.add_tensor(own_name, weight)
        else:
            writer.add_tensor(own_name, gguf.quantize(weight, q8), raw_dtype=q8)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextlib.contextmanager
def serving(file: Path) -> Iterator[str]:
    """Yields the server's URL."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["llama-server", "--model", file, "--port", port, "--ctx-size", 1024, "--threads", psutil.cpu_count()]
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while not _is_ready(url := f"http://127.0.0.1:{port}"):
                assert process.poll() is None, "llama-server has ended"
                time.sleep(0.2)
            yield url
        finally:
            process.terminate()


def _is_ready(url: str) -> bool:
    with contextlib.suppress(requests.ConnectionError):
        return requests.get(f"{url}/health", timeout=5).ok
    return False


def complete(url: str, tokens: list[int], count: int, **options: object) -> list[int]:
    body = {"prompt": tokens, "n_predict": count, "temperature": 0, "return_tokens": True, **options}
    return requests.post(f"{url}/completion", json=body, timeout=600).json()["tokens"]


def next_tokens(url: str, tokens: list[int]) -> np.ndarray:
    """Returns its choice after each position of the text."""
    return np.array([complete(url, tokens[:end], 1)[0] for end in range(1, len(tokens) + 1)])
