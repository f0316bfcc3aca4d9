"""Reproduces nn.TransformerEncoder's fast path in operations that can be exported.

In eval mode PyTorch runs fused kernels on nested tensors, which no exporter takes. That path also gives zeros for
padded steps, where the ordinary one gives other numbers, so switching it off alone would change the model's answers.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch

_forward = torch.nn.TransformerEncoder.forward


@contextmanager
def unfused_transformers() -> Iterator[None]:
    if not torch.backends.mha.get_fastpath_enabled():  # the user's code has switched it off
        yield
        return
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with mock.patch.object(torch.nn.TransformerEncoder, "forward", _zeroing_padded_steps):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(True)


def _zeroing_padded_steps(
    self: Any, src: torch.Tensor, mask: Any = None, src_key_padding_mask: Any = None, is_causal: bool | None = None
) -> Any:
    arguments = self, src, mask, src_key_padding_mask, is_causal
    nests = getattr(self, "use_nested_tensor", False) and not self.layers[0].training and src.dim() == 3
    if not nests or src_key_padding_mask is None or mask is not None or torch.is_autocast_enabled():
        return _forward(*arguments)
    padded = src_key_padding_mask.to(torch.bool)
    if getattr(self, "mask_check", True):
        # PyTorch takes the ordinary path for the whole batch if any row has a step after its padding.
        after_padding = (padded.long().cumsum(1) > 0) & ~padded
        padded = padded & (after_padding.long().sum() == 0)
    with self.layers[-1].register_forward_hook(lambda _, __, steps: steps.masked_fill(padded[..., None], 0)):
        return _forward(*arguments)
