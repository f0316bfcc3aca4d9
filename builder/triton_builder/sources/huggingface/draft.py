"""Drafts a spec for a transformers model from its small files and a trial run with random weights."""

import dataclasses
import posixpath
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest import mock

import transformers

from triton_builder.core.errors import InputError
from triton_builder.sources.base import DraftRequest
from triton_builder.sources.checkpoints.formats import open_checkpoint
from triton_builder.sources.drafting.draft import BATCH_SIZES, Block, Draft, Noted, model_block, model_name
from triton_builder.sources.eager.user_code import reported_as
from triton_builder.sources.fetcher import HUB_ID
from triton_builder.sources.huggingface.encoder import Encoder
from triton_builder.sources.huggingface.files import (
    ACTIVATION_KEYS,
    ADAPTER,
    MODULES,
    fetch_adapter,
    has_tokenizer,
    small_files,
)
from triton_builder.sources.huggingface.generators import add_generator
from triton_builder.sources.huggingface.layouts import MOST_TOKENS, Layout, layouts, token_limit
from triton_builder.sources.huggingface.model import chain_of, generates, model_class, read_config, wrapped
from triton_builder.sources.huggingface.processors import Processors
from triton_builder.sources.huggingface.trial import first_that_runs, served_outputs
from triton_builder.spec.schema import OWN_LABELS

if TYPE_CHECKING:
    from triton_builder.sources.huggingface.adapters import Adapter

TOWERS = {"text": "input_ids", "image": "pixel_values", "audio": "input_features"}
PROMPT_LENGTH = Noted({"dtype": "int64", "shape": ["batch", 1], "range": [0, 3]}, "the tokens that pooling leaves out")


@dataclasses.dataclass(frozen=True)
class DraftedModel:
    """What decides which tasks fit a model."""

    kind: Any  # its class in transformers
    config: Any
    files: Processors
    outputs: Mapping[str, list[str]]  # of each model of the draft
    is_chain: bool  # sentence-transformers' modules are exported with it
    processor: str | None  # where its processor is, unless beside its weights

    @property
    def last(self) -> str:
        return list(self.outputs)[-1]

    @property
    def is_cross_encoder(self) -> bool:
        """Whether its files say so. Many cross-encoders look like any classifier."""
        has_activation = any(getattr(self.config, key, None) for key in ACTIVATION_KEYS)
        return has_activation or (self.is_chain and self.outputs[self.last] == ["logits"])

    def is_a(self, *endings: str) -> bool:
        return bool(self.kind.__name__.endswith(endings))


def draft(request: DraftRequest) -> Draft:
    stem = posixpath.basename(request.opened[1] or request.place.partition("@")[0].rstrip("/"))
    name = model_name(Path(request.opened[1]).resolve().name if stem in (".", "..") else stem)
    drafted, form, adapter = Draft(name, Block(), Block(batch=BATCH_SIZES), Block()), request.format or "onnx", None
    files, processor = _files(base := request), None
    if ADAPTER[0] in request.weights_folder()[1]:
        adapter, base = _adapter_and_base(request)
        own, files = files.files, _files(base)
        if has_tokenizer(own) or "preprocessor_config.json" in own:
            files, processor = Processors({**files.files, **own}), _place(request).value
    drafted.source.update(huggingface=_place(base), **{"adapter": _place(request)} if adapter else {})
    with files.folder() as folder:
        config = read_config(folder)
    drafted.requirements += ["timm"] if '"model_type": "timm_' in config.to_json_string(use_diff=False) else []
    head = adapter.architecture(config) if adapter else None
    is_chain = _is_chain(files) and not (head and "For" in head)  # an adapter's own head replaces the chain
    if is_chain:
        kind = _add_chain(drafted, form, files)
    else:
        kind = model_class(config, head)
        config.update(adapter.head(config) if adapter else {})
        _add_models(drafted, form, kind, config, files, base)
    _limit_tokens(drafted, config, files)
    outputs = {name: getattr(model["outputs"], "value", model["outputs"]) for name, model in drafted.models.items()}
    drafted.transformers = DraftedModel(kind, config, files, outputs, is_chain, processor)
    return drafted


def _is_chain(files: Processors) -> bool:
    if MODULES not in files.files:
        return False
    from triton_builder.sources.huggingface.chain import saved_class  # that library is slow to import

    return saved_class(files) is not None


def _add_chain(drafted: Draft, form: str, files: Processors) -> Any:
    """Adds sentence-transformers' modules as one model, and returns the class of the transformers model inside."""

    def with_random_weights(kind: Any, /, *_: object, config: Any, **__: object) -> Any:
        return kind(config).float().eval()

    with mock.patch.object(transformers.PreTrainedModel, "from_pretrained", classmethod(with_random_weights)):
        chain: Any = chain_of(files, lambda loader: loader())
    layout, outputs = _tried(drafted, chain, chain.model.forward, "input_ids", chain.model, files)
    inputs = layout.inputs | ({"prompt_length": PROMPT_LENGTH} if chain.skips_prompt else {})
    answer = next(iter(outputs))
    served = Noted([answer], "add last_hidden_state for each token's vector" if answer == "embedding" else "")
    drafted.source["args"] = Noted({"sentence_transformers": True}, "that library's own modules follow the model")
    drafted.models[drafted.name] = model_block(drafted.name, form, inputs, served)
    return type(chain.model)


def _add_models(drafted: Draft, form: str, kind: Any, config: Any, files: Processors, request: DraftRequest) -> None:
    if generates(kind) and not config.is_encoder_decoder:
        add_generator(drafted, form, kind, config, files, {})
        return
    with reported_as(InputError, f"transformers could not build a {kind.__name__}"):
        model = kind(config).float().eval()
    name, main = drafted.name, model.main_input_name
    towers = [one for one in TOWERS if hasattr(model, f"get_{one}_features")] if kind.__name__.endswith("Model") else []
    if generates(kind):
        encoder = model.get_encoder()
        layout, _ = _tried(drafted, encoder, encoder.forward, main, model, files)
        add_generator(drafted, form, kind, config, files, layout.inputs)
    elif "text" in towers and len(towers) > 1:
        drafted.source["args"] = Noted({"normalize": True}, "so that the product of two embeddings is their cosine")
        for tower in towers:
            method = getattr(Encoder(model), f"{tower}_features")
            layout, _ = _tried(drafted, method, getattr(model, f"get_{tower}_features"), TOWERS[tower], model, files)
            drafted.models[f"{name}_{tower}"] = model_block(
                name, form, layout.inputs, ["embedding"], method=method.__name__
            )
    else:
        layout, outputs = _tried(drafted, wrapped(model), model.forward, main, model, files)
        served = served_outputs(outputs)
        is_image_encoder = main == "pixel_values" and files.has_processor and served == ["last_hidden_state"]
        if is_image_encoder and "pooler_output" in outputs and _has_pooler(model, request):
            served.append("pooler_output")
        drafted.models[name] = model_block(name, form, layout.inputs, served)
        classes = len(config.id2label or ())
        if kind.__name__.endswith("Classification") and classes > 1 and outputs["logits"].shape[1:] == (classes,):
            drafted.models[name]["labels"] = Noted({"logits": OWN_LABELS}, "for Triton's classification extension")


def _has_pooler(model: Any, request: DraftRequest) -> bool:
    """A pooler with weights may have been left out of the checkpoint, and only the checkpoint tells."""
    if not any(key.startswith("pooler.") for key in model.state_dict()):
        return True
    return any("pooler." in key for key in open_checkpoint(request.located).tensors)


def _tried(
    drafted: Draft, method: Any, signature: Any, main: str, model: Any, files: Processors
) -> tuple[Layout, Mapping[str, Any]]:
    """Finds inputs on which a method runs, and adds their dims to the draft."""
    layout, outputs = first_that_runs(method, layouts(signature, main, model.config, files), type(model).__name__)
    drafted.dims.update(layout.dims, batch=BATCH_SIZES | {"max": min(layout.most_rows, drafted.dims["batch"]["max"])})
    return layout, outputs


def _limit_tokens(drafted: Draft, config: Any, files: Processors) -> None:
    """Keeps long texts affordable, and says where the draft takes less than the model."""
    rows = drafted.dims["batch"]["max"]
    for name in drafted.dims.keys() & {"tokens", "past"}:
        sizes = getattr(drafted.dims[name], "value", drafted.dims[name])
        if rows * sizes["max"] > MOST_TOKENS:
            sizes["budget"] = MOST_TOKENS
    if (own := token_limit(config.get_text_config(), files) or 0) > MOST_TOKENS:
        drafted.notes.append(f"The model takes {own} tokens, and the draft {MOST_TOKENS}. Raise its dim for more.")


def _files(request: DraftRequest) -> Processors:
    return Processors(small_files(request.opened[0], request.weights_folder()[0]))


def _place(request: DraftRequest) -> Noted:
    written, commits = (
        request.place_in_spec if request.place == request.written else request.written,
        request.opened[0].commits(),
    )
    return Noted(
        written, "".join(f"add @{commit} to pin this revision" for commit in commits.values() if "@" not in written)
    )


def _adapter_and_base(request: DraftRequest) -> "tuple[Adapter, DraftRequest]":
    from triton_builder.sources.huggingface.adapters import Adapter

    adapter = Adapter(fetch_adapter(request.fetcher, request.place))
    written, revision = adapter.config.base_model_name_or_path or "", adapter.config.revision
    beside = (Path(request.opened[1], one, written) for one in ("", "..") if "://" not in request.place)
    local = next((str(path) for path in (Path(written), *beside) if written and (path / "config.json").exists()), None)
    if not (local or HUB_ID.fullmatch(written)):
        raise InputError(
            f"the adapter's base model, '{written}', is neither a folder here nor ORG/NAME",
            "Run init on the base model, and add 'adapter' to the source that it writes.",
        )
    return adapter, dataclasses.replace(request, written=local or (f"{written}@{revision}" if revision else written))
