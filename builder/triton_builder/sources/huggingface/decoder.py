"""Wraps transformers' causal language models and encoder-decoders in methods for a decoding loop."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import transformers
from transformers.cache_utils import DynamicCache, EncoderDecoderCache

from triton_builder.core.errors import InputError
from triton_builder.sources.eager.decoding import CachedDecoder
from triton_builder.sources.eager.outputs import Named
from triton_builder.sources.eager.user_code import reported_as
from triton_builder.sources.huggingface.cache import Stacking, added_to, empty_cache, tensors_of
from triton_builder.sources.huggingface.encoder import Encoder, checked_call
from triton_builder.sources.huggingface.grouped_queries import shared_keys_and_values
from triton_builder.sources.huggingface.recurrent import flat_state, load_state
from triton_builder.sources.huggingface.shared_states import attending_to_states

Tensor = torch.Tensor


class Decoder(Encoder, CachedDecoder):
    """A causal language model."""

    prefix = ""  # of the decoder's parameters

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        config = model.config.get_text_config(decoder=True)
        limits = (getattr(config, key, None) for key in ("max_target_positions", "max_position_embeddings"))
        self.positions: int | None = next((limit for limit in limits if limit and limit > 0), None)
        self._rope_switch = _rope_switch(config)
        self._parameter_names = set(inspect.signature(model.forward).parameters)
        self._cache_key = "cache" if "cache" in self._parameter_names else "past_key_values"  # by transformers' version
        self._stackings: list[Stacking] | str
        try:
            with reported_as(InputError, "a trial step failed"), torch.no_grad():
                self._stackings = list(map(Stacking.of, self._trial_caches()))
        except InputError as error:  # its other methods need no cache
            self._stackings = f"{type(model).__name__} cannot be given a cache: {error.message}"

    def stackings(self) -> list[Stacking]:
        """The form of its cache, and then that of an encoder-decoder's cross-attention."""
        if isinstance(self._stackings, str):
            raise InputError(self._stackings)
        return self._stackings

    @property
    def takes_padding(self) -> bool:
        """Whether rows may differ in length: it takes their positions, or has no table of positions."""
        return f"{self.prefix}position_ids" in self._parameter_names or self.positions is None

    def require_context(self, context: int) -> None:
        if self._rope_switch and context > self._rope_switch:
            raise InputError(
                f"with rope_type longrope, its rotary frequencies change once a text has more than {self._rope_switch} "
                "tokens, and the cache of all earlier tokens is then wrong",
                f"Lower the max of the dim 'past' to {self._rope_switch - 1}.",
            )

    def step(
        self,
        input_ids: Tensor,
        past: Tensor,
        recent: Tensor,
        *,
        padding: Tensor | None = None,
        state: Tensor | None = None,
    ) -> Named:
        """Returns the next token's `logits`, and `present`. Past the model's last position, the oldest are dropped."""
        return self._step(input_ids, past, recent, padding, {} if state is None else {"state": state})

    def uncached_logits(self, input_ids: Tensor, **encoded: Tensor) -> Tensor:
        logits: Tensor = self.model(input_ids=input_ids, use_cache=False).logits
        return logits

    def _step(self, ids: Tensor, past: Tensor, recent: Tensor, padding: Tensor | None, more: dict[str, Any]) -> Named:
        own = self.stackings()[0]
        if not torch.jit.is_tracing() and [past.shape[1], past.shape[3]] != [own.heads, own.width]:
            raise InputError(f"its cache is [batch, {own.heads}, positions, {own.width}], not {list(past.shape)}")
        if self.positions and not self.takes_padding:
            past = past[:, :, recent.shape[2] + ids.shape[1] - self.positions :]
        cache = own.as_cache(past, recent)
        if own.state:
            if "state" not in more:
                raise InputError(f"it needs the input 'state', as [batch, {own.state_size}]")
            load_state(cache, own.state, more.pop("state"))
        places = torch.arange(cache.get_seq_length() + ids.shape[1], device=ids.device)[None].expand(ids.shape[0], -1)
        places = places if padding is None else places - padding
        if last := self._rope_switch or self.positions:
            places = places - (places[:, -1:] + 1 - last).clamp(min=0)
        given = {"attention_mask": (places >= 0).long(), "position_ids": places[:, cache.get_seq_length() :]}
        if not own.parts:  # a state needs no mask, since padding never reaches it
            del given["attention_mask"]
        inputs: dict[str, Any] = {
            self.prefix + key: value for key, value in given.items() if self.prefix + key in self._parameter_names
        }
        cross = more.pop("cross", None)
        inputs |= {f"{self.prefix}input_ids": ids, "use_cache": True, **more}
        inputs[self._cache_key] = cache if cross is None else EncoderDecoderCache(cache, cross)
        with _head_on_last_token(self.model), shared_keys_and_values():
            logits = checked_call(self.model, inputs).logits[:, -1]
        added = own.stacked(added_to(cache)) if own.parts else places[:, None, -ids.shape[1] :, None].to(recent.dtype)
        outputs = Named(logits=logits, present=torch.cat([recent, added], 2))
        if own.state:
            outputs["next_state"] = flat_state(cache, own.state)
        return outputs

    def _trial_caches(self) -> list[Any]:
        cache = empty_cache(self.model.config)
        self.model(input_ids=torch.zeros(1, 1).long(), use_cache=True, **{self._cache_key: cache})
        return [cache]


class EncoderDecoder(Decoder):
    prefix = "decoder_"

    def encode(self, **inputs: Any) -> Tensor:
        states: Tensor = checked_call(self.model.get_encoder(), inputs).last_hidden_state
        return states

    def cross(self, encoder_hidden_states: Tensor) -> Tensor:
        """Returns the cross-attention's keys and values. An export keeps only the layers that compute them."""
        with _without_queries(self._cross_attentions, encoder_hidden_states[:, :1]):
            return self.stackings()[1].stacked(tensors_of(self._first_caches(encoder_hidden_states)[1]))

    def step(
        self,
        input_ids: Tensor,
        past: Tensor,
        recent: Tensor,
        cross: Tensor | None = None,
        *,
        encoder_hidden_states: Tensor | None = None,
        padding: Tensor | None = None,
        **inputs: Any,
    ) -> Named:
        """It takes either the cross-attention's keys and values, or the states that they are made from."""
        if cross is not None and encoder_hidden_states is None:
            # With the keys and values at hand, only the shape of the encoder's states is read.
            more = {"encoder_outputs": _encoded(cross[:, 0, :, :1]), "cross": self.stackings()[1].as_cache(cross)}
            return self._step(input_ids, past, recent, padding, inputs | more)
        if cross is None and encoder_hidden_states is not None:
            # transformers wants a cache for the cross-attention too, which stays empty.
            more = {"encoder_outputs": _encoded(encoder_hidden_states), "cross": DynamicCache()}
            with attending_to_states(self.model):
                return self._step(input_ids, past, recent, padding, inputs | more)
        raise InputError("its step takes either 'cross' or 'encoder_hidden_states'", "Declare one of the two.")

    def next_token(self, decoder_input_ids: Tensor, encoder_hidden_states: Tensor, **inputs: Any) -> Tensor:
        """Returns the logits of the next token, from all the tokens so far and with no cache."""
        # The head is most of a small decoder's work, and only the last position's result is wanted.
        with _head_of(self.model).register_forward_pre_hook(lambda _, given: given[0][:, -1:]):
            logits = self.uncached_logits(decoder_input_ids, encoder_hidden_states=encoder_hidden_states, **inputs)
        return logits[:, -1]

    def uncached_logits(self, input_ids: Tensor, **encoded: Any) -> Tensor:
        states = encoded.pop("encoder_hidden_states")
        logits: Tensor = self._decode(input_ids, states, encoded | {"use_cache": False}).logits
        return logits

    def _decode(self, ids: Tensor, states: Tensor, inputs: dict[str, Any]) -> Any:
        if "decoder_attention_mask" in self._parameter_names:
            # With no mask, transformers looks for packed sequences, by an operator that tracing cannot export.
            inputs.setdefault("decoder_attention_mask", torch.ones_like(ids))
        return checked_call(self.model, inputs | {"decoder_input_ids": ids, "encoder_outputs": _encoded(states)})

    def _first_caches(self, states: Tensor) -> list[Any]:
        caches, ids = [DynamicCache(), DynamicCache()], torch.zeros_like(states[:, :1, 0], dtype=torch.long)
        self._decode(ids, states, {self._cache_key: EncoderDecoderCache(*caches), "use_cache": True})
        return caches

    def _trial_caches(self) -> list[Any]:
        states = torch.zeros(1, 2, self.model.get_encoder().config.hidden_size)
        self._cross_attentions: list[torch.nn.Module] = []

        def note(module: torch.nn.Module, args: Any, kwargs: Any) -> None:
            query = args[0] if args else kwargs.get("hidden_states")
            is_like_a_state = isinstance(query, Tensor) and query.shape == states[:, :1].shape
            if is_like_a_state and any(one is states for one in (*args, *kwargs.values())):
                self._cross_attentions.append(module)

        with _before_each(self.model.modules(), note):
            return self._first_caches(states)


@dataclass
class _Encoded(transformers.modeling_outputs.BaseModelOutput):
    attention_mask: Tensor | None = None  # some speech models read it from here


def _encoded(states: Tensor) -> Any:
    return _Encoded(last_hidden_state=states)


def _rope_switch(config: Any) -> int | None:
    """Returns the length beyond which a model takes other rotary frequencies for a whole text, if it does."""
    rope = getattr(config, "rope_parameters", None) or {}
    for settings in (rope, *rope.values()):  # for all layers, or by their type
        if isinstance(settings, dict) and settings.get("rope_type") == "longrope":
            switch: int = settings["original_max_position_embeddings"]
            return switch if switch < config.max_position_embeddings else None
    return None


@contextmanager
def _before_each(modules: Iterable[torch.nn.Module], hook: Callable[..., Any]) -> Iterator[None]:
    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        yield


def _without_queries(attentions: Iterable[torch.nn.Module], stand_in: Tensor) -> AbstractContextManager[None]:
    """Keys and values are reshaped by the query's shape, which would keep all the decoder's weights in an export."""

    def replace(_: object, args: Any, kwargs: Any) -> tuple[Any, Any]:
        return ((stand_in, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": stand_in})

    return _before_each(attentions, replace)


def _head_of(model: Any) -> Any:
    if (head := model.get_output_embeddings()) is None:
        raise InputError(f"{type(model).__name__} has no head that predicts tokens")
    return head


@contextmanager
def _head_on_last_token(model: Any) -> Iterator[None]:
    """With a matrix and a bias the head exports as a Gemm, which shares a tied embedding's weights and has no copy."""
    head = _head_of(model)
    forward = head.forward

    def on_last_token(states: Tensor) -> Tensor:
        if type(head) is not torch.nn.Linear:
            return torch.as_tensor(forward(states[:, -1:]))
        bias = head.weight.new_zeros(1) if head.bias is None else head.bias
        return torch.nn.functional.linear(states[:, -1], head.weight, bias)[:, None]

    with mock.patch.object(head, "forward", on_last_token):
        yield
