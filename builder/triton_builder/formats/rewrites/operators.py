"""The table of single operators that an ONNX export gets wrong or lacks, each with its rewrite."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from triton_builder.formats.rewrites import (
    arithmetic,
    indexing,
    layers,
    pooling,
    reductions,
    refusals,
    resizing,
    scattering,
)
from triton_builder.formats.rewrites.refusals import refused
from triton_builder.formats.rewrites.tracing import overwrite

# A rewrite takes its operator's arguments. It returns None for those that need no help, or that it does not cover.
Rewrite = Callable[..., Any]
Table = list[tuple[Rewrite, list[object]]]


def _named(*names: str) -> list[object]:
    """Returns the functions and the methods of these names."""
    owners = (torch, torch.special, Tensor)
    return [getattr(owner, name) for name in names for owner in owners if hasattr(owner, name)]


def _in_place(rewrite: Rewrite) -> Rewrite:
    def write(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
        return None if (result := rewrite(tensor, *args, **kwargs)) is None else overwrite(tensor, result)

    return write


def _reflected(rewrite: Rewrite) -> Rewrite:
    return lambda tensor, other: rewrite(other, tensor)


def _in_turn(refusal: Rewrite, rewrite: Rewrite) -> Rewrite:
    return lambda *args, **kwargs: refusal(*args, **kwargs) or rewrite(*args, **kwargs)


def _scalar_kept(operator: Rewrite) -> Rewrite:
    """The exporter turns a scalar into a vector."""
    return lambda input, *args, **kwargs: None if input.dim() else operator(input[None], *args, **kwargs)[0]


def _on_floats(operator: Rewrite) -> Rewrite:
    """The exporter computes in the dtype of an integer input."""
    return lambda input, *args, **kwargs: (
        None if input.is_floating_point() or input.is_complex() else operator(input.float(), *args, **kwargs)
    )


_refuse_divisor = refused("avg_pool with divisor_override", refusals.overrides_divisor)
_left_shift = arithmetic.shift(torch.bitwise_left_shift)
_right_shift = arithmetic.shift(torch.bitwise_right_shift)

_BOTH_EXPORTERS: Table = [
    (arithmetic.signbit, _named("signbit")),
    (arithmetic.copysign, _named("copysign")),
    (_in_place(arithmetic.copysign), _named("copysign_")),
    (arithmetic.atan2, _named("atan2", "arctan2")),
    (_in_place(arithmetic.atan2), _named("atan2_", "arctan2_")),
    (arithmetic.floor_divide, _named("floor_divide", "__floordiv__")),
    (_in_place(arithmetic.floor_divide), _named("floor_divide_", "__ifloordiv__")),
    (_reflected(arithmetic.floor_divide), _named("__rfloordiv__")),
    (arithmetic.remainder, _named("remainder", "__mod__")),
    (_in_place(arithmetic.remainder), _named("remainder_", "__imod__")),
    (_reflected(arithmetic.remainder), _named("__rmod__")),
    (arithmetic.divide, _named("div", "divide")),
    (_in_place(arithmetic.divide), _named("div_", "divide_")),
    (arithmetic.power, _named("pow", "__pow__")),
    (_in_place(arithmetic.power), _named("pow_", "__ipow__")),
    (_reflected(arithmetic.power), _named("__rpow__")),
    (arithmetic.logsigmoid, [functional.logsigmoid]),
    (arithmetic.logaddexp, _named("logaddexp")),
    (arithmetic.logaddexp2, _named("logaddexp2")),
    (arithmetic.isclose, _named("isclose")),
    (arithmetic.softplus, [functional.softplus]),
    (arithmetic.linspace, [torch.linspace]),
    (arithmetic.logspace, [torch.logspace]),
    (scattering.index_put, _named("index_put")),
    (_in_place(scattering.index_put), _named("index_put_")),
    (scattering.put, _named("put")),
    (_in_place(scattering.put), _named("put_")),
    (scattering.index_add, _named("index_add")),
    (_in_place(scattering.index_add), _named("index_add_")),
    (scattering.index_reduce, _named("index_reduce")),
    (_in_place(scattering.index_reduce), _named("index_reduce_")),
    (scattering.scatter, _named("scatter")),
    (_in_place(scattering.scatter), _named("scatter_")),
    (scattering.scatter_reduce, _named("scatter_reduce")),
    (_in_place(scattering.scatter_reduce), _named("scatter_reduce_")),
    (indexing.roll, _named("roll")),
    (indexing.diagonal_copy, _named("diagonal_copy")),
    (indexing.diag, _named("diag")),
    (indexing.trace, _named("trace")),
    (indexing.searchsorted, [torch.searchsorted]),
    (reductions.logsumexp, _named("logsumexp")),
    (reductions.logcumsumexp, _named("logcumsumexp")),
    (reductions.whole_norm(torch.linalg.norm), [torch.linalg.norm]),
    (reductions.whole_norm(torch.linalg.vector_norm), [torch.linalg.vector_norm]),
    (reductions.whole_norm(torch.norm), _named("norm")),
    (layers.attention, [functional.scaled_dot_product_attention]),
    (layers.multi_head_attention, [functional.multi_head_attention_forward]),
    (pooling.adaptive_average(1), [functional.adaptive_avg_pool1d]),
    (pooling.adaptive_average(2), [functional.adaptive_avg_pool2d]),
    (pooling.adaptive_average(3), [functional.adaptive_avg_pool3d]),
    (pooling.adaptive_max(1), [functional.adaptive_max_pool1d]),
    (pooling.adaptive_max(2), [functional.adaptive_max_pool2d]),
    (pooling.adaptive_max(3), [functional.adaptive_max_pool3d]),
    (pooling.adaptive_max_with_indices(1), [functional.adaptive_max_pool1d_with_indices, torch.adaptive_max_pool1d]),
    (pooling.adaptive_max_with_indices(2), [functional.adaptive_max_pool2d_with_indices]),
    (pooling.adaptive_max_with_indices(3), [functional.adaptive_max_pool3d_with_indices]),
    (resizing.interpolate, [functional.interpolate]),
    (layers.grid_sample, [functional.grid_sample]),
    (layers.binary_cross_entropy_with_logits, [functional.binary_cross_entropy_with_logits]),
    (layers.multilabel_soft_margin_loss, [functional.multilabel_soft_margin_loss]),
    (layers.istft, _named("istft")),
]
_TRACING_EXPORTER: Table = [
    # The tracer takes `data` for a constant.
    (Tensor.detach, [Tensor.data.__get__]),  # type: ignore[attr-defined]
    (arithmetic.right_shift, _named("bitwise_right_shift", "__rshift__")),
    (_in_place(arithmetic.right_shift), _named("bitwise_right_shift_", "__irshift__")),
    (_reflected(arithmetic.right_shift), _named("__rrshift__")),
    (_in_place(Tensor.__lshift__), _named("__ilshift__")),
    (arithmetic.addcmul, _named("addcmul")),
    (_in_place(arithmetic.addcmul), _named("addcmul_")),
    (arithmetic.addcdiv, _named("addcdiv")),
    (_in_place(arithmetic.addcdiv), _named("addcdiv_")),
    (_scalar_kept(torch.log10), _named("log10")),
    (_in_place(_scalar_kept(torch.log10)), _named("log10_")),
    (_scalar_kept(torch.nan_to_num), _named("nan_to_num")),
    (_in_place(_scalar_kept(torch.nan_to_num)), _named("nan_to_num_")),
    (_on_floats(torch.logit), _named("logit")),
    (indexing.getitem, _named("__getitem__")),
    (indexing.repeat_interleave, _named("repeat_interleave")),
    (indexing.narrow, _named("narrow")),
    (indexing.narrow_copy, _named("narrow_copy")),
    (indexing.diagonal, _named("diagonal")),
    (indexing.linalg_diagonal, [torch.linalg.diagonal]),
    (indexing.unique, _named("unique")),
    (reductions.any_nonzero, _named("any")),
    (reductions.all_nonzero, _named("all")),
    (reductions.count_nonzero, _named("count_nonzero")),
    (reductions.dist, _named("dist")),
    (reductions.cosine_similarity, [functional.cosine_similarity]),
    (reductions.pairwise_distance, [functional.pairwise_distance]),
    (reductions.cdist, [torch.cdist]),
    (pooling.with_batch_axis(functional.max_pool1d, 1), [functional.max_pool1d]),
    (pooling.with_batch_axis(functional.max_pool2d, 2), [functional.max_pool2d]),
    (pooling.with_batch_axis(functional.max_pool3d, 3), [functional.max_pool3d]),
    (pooling.with_batch_axis(functional.avg_pool1d, 1), [functional.avg_pool1d]),
    (_in_turn(_refuse_divisor, pooling.with_batch_axis(functional.avg_pool2d, 2)), [functional.avg_pool2d]),
    (_in_turn(_refuse_divisor, pooling.with_batch_axis(functional.avg_pool3d, 3)), [functional.avg_pool3d]),
    (refused("an embedding with max_norm", refusals.renormalizes), [functional.embedding]),
    (refused("embedding_bag with max_norm or padding_idx", refusals.renormalizes_or_pads), [functional.embedding_bag]),
    (
        refused("std or var with a fractional correction, or with keepdim and no dim", refusals.is_unusual_variance),
        _named("std", "var", "std_mean", "var_mean"),
    ),
    (refused("pad with a negative circular width", refusals.crops_circularly), [functional.pad]),
]
_DYNAMO_EXPORTER: Table = [
    (arithmetic.angle, _named("angle")),
    (_left_shift, _named("__lshift__")),
    (_in_place(_left_shift), _named("__ilshift__")),
    (_right_shift, _named("__rshift__")),
    (_in_place(_right_shift), _named("__irshift__")),
    (scattering.scatter_add, _named("scatter_add")),
    (_in_place(scattering.scatter_add), _named("scatter_add_")),
    (indexing.bucketize, [torch.bucketize]),
    (_refuse_divisor, [functional.avg_pool2d, functional.avg_pool3d]),
    (refused("log_ndtr"), [torch.special.log_ndtr]),
    (refused("erfcx"), [torch.special.erfcx]),
    (refused("batch_norm in training mode", refusals.trains_batch_norm), [functional.batch_norm]),
]

TRACE_REWRITES = {one: rewrite for rewrite, operators in _BOTH_EXPORTERS + _TRACING_EXPORTER for one in operators}
DYNAMO_REWRITES = {one: rewrite for rewrite, operators in _BOTH_EXPORTERS + _DYNAMO_EXPORTER for one in operators}
