"""A small diffusion network. An image is a clip of one frame."""

from typing import Any

import torch
from torch import Tensor, nn


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.modulate = nn.GroupNorm(4, width), nn.Linear(width, width)
        self.mix = nn.Conv3d(width, width, 3, padding=1)

    def forward(self, hidden: Tensor, condition: Tensor) -> Tensor:
        shift = self.modulate(condition)[:, :, None, None, None]
        return hidden + self.mix(nn.functional.silu(self.norm(hidden) + shift))


class Denoiser(nn.Module):
    """Takes a batch as the data loader makes it, and estimates the clean clip."""

    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.enter, self.leave = nn.Conv3d(3, width, 1), nn.Conv3d(width, 3, 1)
        self.level, self.kinds = nn.Linear(1, width), nn.Embedding(2, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(2))

    def forward(self, batch: dict[str, Any]) -> Tensor:
        sigma, is_given = batch["sigma"], batch["given_frames"][:, None, :, None, None]
        noise = batch["noise"] * sigma[:, None, None, None, None] * (1 - is_given)
        hidden = self.enter(batch["video"].float() / 127.5 - 1 + noise)
        condition = self.level(sigma[:, None]) + self.kinds.weight[["image", "video"].index(batch["kind"])]
        for block in self.blocks:
            hidden = block(hidden, condition)
        return torch.tanh(self.leave(hidden))
