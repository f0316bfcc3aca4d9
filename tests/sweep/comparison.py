"""Tells a wrong answer from an error of rounding."""

import torch

RTOL, ATOL = 1e-3, 1e-5


def difference(sample, tensors, got, want):
    """Describes the first difference from PyTorch's finite results, or returns None."""
    if (kinds := _kinds(got)) != _kinds(want):
        return f"{kinds}, not {_kinds(want)}"
    if not _first(sample, got, want, [0] * len(want)):
        return None
    return _first(sample, got, want, _rounding(sample, tensors, want))


def _kinds(results):
    return [f"{one.dtype}{list(one.shape)}"[6:] for one in results]


def _first(sample, got, want, slacks):
    """Unless elements stand alone, an error counts against the largest of them."""
    for have, wanted, slack in zip(got, want, slacks, strict=True):
        wrong = have != wanted
        if wanted.is_floating_point() and wanted.numel():
            scale = wanted.abs() if sample.is_elementwise else wanted.abs().max()
            wrong = wanted.isfinite() & ~((have - wanted).abs() <= ATOL + RTOL * scale + slack)
        if wrong.any():
            return f"{have[wrong][:3].tolist()}, not {wanted[wrong][:3].tolist()} at {wrong.nonzero()[0].tolist()}"
    return None


def _rounding(sample, tensors, want):
    """Returns how far PyTorch's own results move in double precision.

    Where elements meet, as in a sum that cancels, the inputs also move by their last bits.
    """
    generator, slacks = torch.Generator().manual_seed(0), [torch.zeros(one.shape) for one in want]
    for noise in [0] if sample.is_elementwise else [0, *[2**-22] * 8]:
        moved = [
            one.double() * (1 + noise * torch.randn(one.shape, generator=generator).double())
            if one.is_floating_point()
            else one
            for one in tensors
        ]
        exact = sample.answer(moved) or want
        for index, (one, wanted) in enumerate(zip(exact, want, strict=True)):
            if wanted.is_floating_point() and one.shape == wanted.shape:
                spread = 2 * (one - wanted).abs().nan_to_num(0, 0)
                slacks[index] = slacks[index].maximum(spread if sample.is_elementwise else spread.max())
    return slacks
