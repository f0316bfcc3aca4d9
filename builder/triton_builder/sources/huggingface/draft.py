"""Drafts a spec for a transformers model from its configuration files, without downloading the weights."""

import inspect
import json
import posixpath
import tempfile
from pathlib import Path
from typing import Any

from triton_builder.core.errors import InputError
from triton_builder.sources.drafting.draft import BATCH_SIZES, Block, Draft, Noted, model_block
from triton_builder.sources.huggingface.generators import add_generator
from triton_builder.sources.huggingface.model import model_class, read_config
from triton_builder.system.storage.store import Store

MOST_TOKENS = 512
MOST_FRAMES = 3000
USUAL_IMAGE_SIZE = 224
POOLING_FLAGS = {"pooling_mode_mean_tokens": "mean", "pooling_mode_cls_token": "cls", "pooling_mode_max_tokens": "max"}
HEAD_OUTPUTS = {
    "ForSequenceClassification": ["logits"],
    "ForTokenClassification": ["logits"],
    "ForImageClassification": ["logits"],
    "ForQuestionAnswering": ["start_logits", "end_logits"],
    "ForCTC": ["logits"],
    "Model": ["last_hidden_state"],
}
TASK_COMMENTS = {"generate": "a prompt in, its continuation out", "transcribe": "a WAV or FLAC file in, its text out"}
OWN_FACTORY = "Write a factory that returns a module of tensors, and run triton-builder init FILE.py:NAME."


class _Files:
    def __init__(self, store: Store, folder: str) -> None:
        self._store, self._folder = store, folder

    def read(self, name: str) -> Any:
        path = self._store.fetch(posixpath.join(self._folder, name))
        try:
            return json.loads(path.read_bytes()) if path else {}
        except ValueError as error:
            raise InputError(f"its {name} is not valid JSON: {error}") from error

    def config(self) -> Any:
        with tempfile.TemporaryDirectory() as scratch:
            if fields := self.read("config.json"):
                Path(scratch, "config.json").write_text(json.dumps(fields))
            return read_config(Path(scratch))


def draft(store: Store, folder: str, written: str, name: str, form: str, *, has_tokenizer: bool) -> Draft:
    files = _Files(store, folder)
    config = files.config()
    kind = model_class(config)
    pin = "".join(f"add @{commit} to pin this revision" for commit in store.commits().values() if "@" not in written)
    source, dims = Block(huggingface=Noted(written, pin) if pin else written), Block(batch=BATCH_SIZES)
    inputs = {} if kind.can_generate() and not config.is_encoder_decoder else _inputs(kind, config, files, dims)
    if kind.can_generate():
        add_generator(drafted := Draft(name, source, dims, Block()), form, kind, config, inputs)
        task = "generate" if kind.main_input_name == "input_ids" else config.model_type == "whisper" and "transcribe"
        if task and has_tokenizer:
            drafted.tasks[task] = Noted({"model": list(drafted.models)[-1]}, TASK_COMMENTS[task])
        elif task:
            drafted.notes.append(f"It has no tokenizer.json, so it gets tensor models and no task '{task}'.")
        return drafted
    outputs: object = next((names for head, names in HEAD_OUTPUTS.items() if kind.__name__.endswith(head)), None)
    if outputs is None:
        raise InputError(f"{kind.__name__} is not an encoder, a classifier or a generator of text", OWN_FACTORY)
    if pooling := _pooling(files):
        source["args"] = Noted(pooling, "as sentence-transformers does for this model")
        outputs = Noted(["embedding"], "add last_hidden_state for each token's vector")
    return Draft(name, source, dims, Block({name: model_block(name, form, inputs, outputs)}))


def _inputs(kind: Any, config: Any, files: _Files, dims: Block) -> dict[str, Any]:
    main, takes = kind.main_input_name, inspect.signature(kind.forward).parameters
    own, prepared = getattr(config, "encoder", config), files.read("preprocessor_config.json")
    if main == "input_ids" and "pixel_values" not in takes:
        dims["tokens"] = _token_dim(own, files)
        ids = {"dtype": "int64", "shape": ["batch", "tokens"]}
        inputs = {main: Noted(ids | {"range": [0, own.vocab_size - 1]}, "the range is for examples: the vocabulary")}
        inputs["attention_mask"] = Noted(ids | {"mask": "attention"}, "examples are ones, then padding")
        if "token_type_ids" in takes and getattr(own, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = Noted(ids | {"range": [0, own.type_vocab_size - 1]}, "remove it to mean zeros")
        return inputs
    if main == "pixel_values":
        shape = ["batch", getattr(own, "num_channels", 3), *_image_size(own, prepared)]
        return {main: Noted({"dtype": "float32", "shape": shape}, "resized and normalised by the client")}
    if main == "input_features" and hasattr(own, "num_mel_bins"):
        frames = prepared.get("nb_max_frames") or 2 * own.max_source_positions
        tensor = {"dtype": "float32", "shape": ["batch", own.num_mel_bins, frames], "range": [-1, 1.5]}
        dims["batch"] = BATCH_SIZES | {"max": 4}
        return {main: Noted(tensor, "log-mel frames")}
    if main == "input_features" and hasattr(own, "input_feat_per_channel"):
        most = min(MOST_FRAMES, own.max_source_positions)
        dims |= {"batch": BATCH_SIZES | {"max": 4}, "frames": {"min": 4, "opt": min(256, most), "max": most}}
        features = {"dtype": "float32", "shape": ["batch", "frames", own.input_feat_per_channel * own.input_channels]}
        mask = {"dtype": "int64", "shape": ["batch", "frames"], "mask": "attention"}
        return {main: Noted(features, "filter-bank frames"), "attention_mask": mask}
    if main == "input_values":
        rate = prepared.get("sampling_rate", 16_000)
        dims |= {"batch": BATCH_SIZES | {"max": 4}, "samples": {"min": rate // 10, "opt": 2 * rate, "max": 10 * rate}}
        return {main: Noted({"dtype": "float32", "shape": ["batch", "samples"]}, f"normalised audio at {rate} Hz")}
    raise InputError(f"the inputs of {kind.__name__} are not plain text, images or audio", OWN_FACTORY)


def _token_dim(config: Any, files: _Files) -> dict[str, int]:
    positions = getattr(config, "max_position_embeddings", None)
    # A table a little longer than a round size keeps its first rows for padding, as in RoBERTa.
    limits = [
        positions and (positions - positions % 8 or positions),
        files.read("sentence_bert_config.json").get("max_seq_length"),
        files.read("tokenizer_config.json").get("model_max_length"),
    ]
    most = min(int(limit) for limit in (*limits, MOST_TOKENS) if limit and limit > 0)
    return {"min": 1, "opt": min(32, most), "max": most}


def _image_size(config: Any, prepared: dict[str, Any]) -> list[int]:
    cropped = prepared.get("crop_size") if prepared.get("do_center_crop", True) else None
    size = cropped or prepared.get("size") or getattr(config, "image_size", USUAL_IMAGE_SIZE)
    if isinstance(size, dict):
        edge = size.get("shortest_edge") or USUAL_IMAGE_SIZE
        return [size.get("height") or edge, size.get("width") or edge]
    return list(size) if isinstance(size, list | tuple) else [size, size]


def _pooling(files: _Files) -> dict[str, Any]:
    """Returns the args for sentence-transformers' steps after the encoder. Omitting one would give other vectors."""
    args: dict[str, Any] = {}
    for step in files.read("modules.json")[1:] if files.read("modules.json") else ():
        kind = step["type"].rpartition(".")[2]
        if kind == "Normalize":
            args["normalize"] = True
        elif kind == "Pooling":
            settings = files.read(posixpath.join(step["path"], "config.json"))
            flags = [key for key, value in settings.items() if key.startswith("pooling_mode_") and value]
            modes = [POOLING_FLAGS.get(flag, flag) for flag in flags] or [str(settings.get("pooling_mode"))]
            if len(modes) > 1 or modes[0] not in POOLING_FLAGS.values():
                raise InputError(f"its pooling, {' and '.join(modes)}, is not mean, cls or max", OWN_FACTORY)
            args["pooling"] = modes[0]
        else:
            raise InputError(f"its sentence-transformers pipeline has a {kind} step", OWN_FACTORY)
    return args
