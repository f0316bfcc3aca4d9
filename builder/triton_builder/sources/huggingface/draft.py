"""Drafts a spec for a transformers model from its small files and a trial run, without downloading the weights."""

import dataclasses
import posixpath
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from triton_builder.core.errors import InputError
from triton_builder.sources.base import DraftRequest
from triton_builder.sources.drafting.draft import BATCH_SIZES, Block, Draft, Noted, model_block, model_name
from triton_builder.sources.eager.user_code import reported_as
from triton_builder.sources.fetcher import HUB_ID
from triton_builder.sources.huggingface import ADAPTER, HuggingFace, has_tokenizer, sentence_transformers
from triton_builder.sources.huggingface.draft_task import add_task
from triton_builder.sources.huggingface.encoder import Encoder
from triton_builder.sources.huggingface.generators import add_generator
from triton_builder.sources.huggingface.layouts import Layout, layouts
from triton_builder.sources.huggingface.model import generates, model_class, read_config
from triton_builder.sources.huggingface.processors import Processors
from triton_builder.sources.huggingface.trial import first_that_runs, served_outputs
from triton_builder.spec.schema import OWN_LABELS

if TYPE_CHECKING:
    from triton_builder.sources.huggingface.adapters import Adapter

TOWERS = {"text": "input_ids", "image": "pixel_values", "audio": "input_features"}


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
    pooling = sentence_transformers.pooling(files)
    kind = model_class(config, adapter.architecture(config) if adapter else None, pools=bool(pooling))
    config.update(adapter.head(config) if adapter else {})
    if generates(kind) and not config.is_encoder_decoder:
        add_generator(drafted, form, kind, config, {})
    else:
        with reported_as(InputError, f"transformers could not build a {kind.__name__}"):
            model = kind(config).float().eval()
        _add_models(drafted, form, model, files, pooling)
    add_task(drafted, kind, config, files, processor)
    return drafted


def _add_models(drafted: Draft, form: str, model: Any, files: Processors, pooling: Mapping[str, Any]) -> None:
    name, kind, config = drafted.name, type(model), model.config
    towers = [one for one in TOWERS if hasattr(model, f"get_{one}_features")] if kind.__name__.endswith("Model") else []

    def tried(method: Any, signature: Any, main: str) -> tuple[Layout, Mapping[str, Any]]:
        layout, outputs = first_that_runs(method, layouts(signature, main, config, files), kind.__name__)
        drafted.dims.update(
            layout.dims, batch=BATCH_SIZES | {"max": min(layout.most_rows, drafted.dims["batch"]["max"])}
        )
        return layout, outputs

    if generates(kind):
        encoder = model.get_encoder()
        add_generator(drafted, form, kind, config, tried(encoder, encoder.forward, model.main_input_name)[0].inputs)
    elif "text" in towers and len(towers) > 1:
        drafted.source["args"] = Noted({"normalize": True}, "so that the product of two embeddings is their cosine")
        for tower in towers:
            method = getattr(Encoder(model), f"{tower}_features")
            layout, _ = tried(method, getattr(model, f"get_{tower}_features"), TOWERS[tower])
            drafted.models[f"{name}_{tower}"] = model_block(
                name, form, layout.inputs, ["embedding"], method=method.__name__
            )
    else:
        layout, outputs = tried(Encoder(model), model.forward, model.main_input_name)
        drafted.models[name] = model_block(name, form, layout.inputs, served_outputs(outputs))
        if pooling:
            drafted.source["args"] = Noted(pooling, "as sentence-transformers does for this model")
            drafted.models[name]["outputs"] = Noted(["embedding"], "add last_hidden_state for each token's vector")
        elif kind.__name__.endswith("Classification") and outputs["logits"].shape[1:] == (
            len(config.id2label or ()),
        ) != (1,):
            drafted.models[name]["labels"] = Noted({"logits": OWN_LABELS}, "for Triton's classification extension")


def _files(request: DraftRequest) -> Processors:
    (store, _), (folder, _) = request.opened, request.weights_folder()

    def fetched(names: Any) -> dict[str, Path]:
        return {name: file for name in names if (file := store.fetch(posixpath.join(folder, name)))}

    files = Processors(fetched(HuggingFace.beside))
    steps = [posixpath.join(step["path"], "config.json") for step in files.read("modules.json")]
    return Processors({**files.files, **fetched(steps)})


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

    adapter = Adapter(request.fetcher.some_of(request.place, ADAPTER))
    written, revision = adapter.config.base_model_name_or_path or "", adapter.config.revision
    beside = (Path(request.opened[1], one, written) for one in ("", "..") if "://" not in request.place)
    local = next((str(path) for path in (Path(written), *beside) if written and (path / "config.json").exists()), None)
    if not (local or HUB_ID.fullmatch(written)):
        raise InputError(
            f"the adapter's base model, '{written}', is neither a folder here nor ORG/NAME",
            "Run init on the base model, and add 'adapter' to the source that it writes.",
        )
    return adapter, dataclasses.replace(request, written=local or (f"{written}@{revision}" if revision else written))
