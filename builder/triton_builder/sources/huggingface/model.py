"""Loads a transformers model."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers

from triton_builder.core.errors import InputError, abridge, suggest
from triton_builder.sources.huggingface.decoder import Decoder, EncoderDecoder
from triton_builder.sources.huggingface.encoder import POOLINGS, Encoder, EndTokenClassifier, with_own_config
from triton_builder.sources.huggingface.processors import Processors
from triton_builder.system.storage.located import Located

if TYPE_CHECKING:
    from triton_builder.sources.huggingface.adapters import Adapter

# A model that was saved with one of these heads is used for its encoder.
PRETRAINING_HEADS = ("ForMaskedLM", "ForPreTraining", "ForMaskedImageModeling")
TRAINING_MASKS = ("masked_spec_embed", "mask_token")  # what replaces masked positions, in training only
LANGUAGE_HEADS = ("ForCausalLM", "LMHeadModel")  # likewise, if its states are pooled


def read_config(folder: Path) -> Any:
    if (folder / "adapter_model.safetensors").exists():
        raise InputError("it is an adapter", "Name it under 'adapter', and its base model under 'huggingface'.")
    if not (folder / "config.json").exists():
        raise InputError("it has no config.json, so it is not a transformers model", "Give the source a 'factory'.")
    try:
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except (ValueError, OSError) as error:
        raise InputError(
            f"transformers {transformers.__version__} cannot build it: {str(error).replace(str(folder), 'it')[:200]}",
            "Upgrade transformers. A model with code of its own, or from another library, needs a 'factory'.",
        ) from error


def model_class(config: Any, architecture: str | None = None, *, pools: bool = False) -> Any:
    """Returns the class that `architecture` names, or else the one that the model was saved from."""
    unused = (*PRETRAINING_HEADS, *(LANGUAGE_HEADS if pools else ()))
    saved = next((name for name in config.architectures or () if not name.endswith(unused)), None)
    if config.model_type == "timm_wrapper" and config.num_labels and not saved:
        saved = "TimmWrapperForImageClassification"
    if architecture or (saved and hasattr(transformers, saved)):
        name = str(architecture or saved)
        if not hasattr(transformers, name):
            raise InputError(f"transformers has no '{name}'; {suggest(name, config.architectures or ())}")
        return getattr(transformers, name)
    return transformers.MODEL_MAPPING[type(config)]


def generates(kind: Any) -> bool:
    """Whether it decodes token by token. Some CTC models have a `generate` too, which runs them once."""
    return bool(kind.can_generate()) and not kind.__name__.endswith("ForCTC")


def load(
    located: Located,
    adapter: "Adapter | None",
    *,
    overwritten: bool,
    architecture: str | None = None,
    sentence_transformers: bool = False,
    pooling: str | None = None,
    normalize: bool = False,
    **options: Any,
) -> torch.nn.Module:
    """Loads and wraps the model. With `overwritten`, its files may lack weights, since a checkpoint is loaded next."""
    if pooling is not None and pooling not in POOLINGS:
        raise InputError(f"there is no pooling '{pooling}'; {suggest(str(pooling), POOLINGS)}")
    whole = functools.partial(_whole_model, adapter=adapter, overwritten=overwritten)
    if sentence_transformers:
        if architecture or pooling or normalize:
            raise InputError("with args.sentence_transformers, the model's own files say its class and its pooling")
        return chain_of(Processors(located.files), lambda loader: whole(functools.partial(loader, **options)))
    with tempfile.TemporaryDirectory() as scratch:
        folder = located.gather(Path(scratch))
        config = read_config(folder)
        kind = model_class(
            config, architecture or (adapter and adapter.architecture(config)) or None, pools=bool(pooling)
        )
        options = (adapter.head(config) if adapter else {}) | options
        model = whole(functools.partial(kind.from_pretrained, folder, **options))
    return wrapped(model, pooling, normalize=normalize)


def chain_of(files: Processors, make: Callable[..., Any]) -> Encoder:
    """Returns sentence-transformers' modules as one. `make` gets the loader of the transformers model inside."""
    from triton_builder.sources.huggingface import chain  # that library is slow to import

    if (kind := chain.saved_class(files)) is None:
        raise InputError(
            "it was not saved by SentenceTransformer or CrossEncoder", "Remove args.sentence_transformers."
        )
    models = []

    def kept(loader: Callable[..., Any]) -> Any:
        models.append(make(loader))
        return with_own_config(models[0])  # CrossEncoder removes a setting that it has read

    with files.folder() as folder:
        read_config(folder)
        library = chain.load_library(kind, folder, kept)
    return chain.Chain(library, models[0])


def _whole_model(loader: Callable[..., Any], *, adapter: "Adapter | None", overwritten: bool) -> Any:
    """transformers fills in the weights that are missing with random numbers, and only logs that."""
    model, report = loader(dtype=torch.float32, output_loading_info=True, ignore_mismatched_sizes=True)
    random = sorted(
        {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
        - (adapter.keys if adapter else set())
    )
    if any(key.startswith("pooler.") for key in random):
        model.pooler = None
    for key in [key for key in random if key.endswith(TRAINING_MASKS)]:
        model.get_parameter(key).data.zero_()
    needed = [key for key in random if not (key.startswith("pooler.") or key.endswith(TRAINING_MASKS))]
    if needed and not overwritten:
        raise InputError(
            f"{type(model).__name__} needs weights that its files lack: {abridge(needed)}",
            "Name the class that was saved with args.architecture, or add the fine-tuned 'checkpoint'.",
        )
    if adapter:
        adapter.load_into(model)
    return model


def wrapped(model: Any, pooling: str | None = None, *, normalize: bool = False) -> Encoder:
    if model.config.is_encoder_decoder:
        return EndTokenClassifier(model) if hasattr(model, "classification_head") else EncoderDecoder(model)
    return Decoder(model) if generates(type(model)) and not pooling else Encoder(model, pooling, normalize=normalize)
