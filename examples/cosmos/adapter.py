"""A Cosmos tokenizer that takes and gives uint8 pixels, from your checkout of cosmos-predict1 or from diffusers."""

from typing import Any

import torch
from torch import Tensor, nn


class Tokenizer(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.encoder, self.decoder = network.encoder_jit(), network.decoder_jit()

    def encode(self, video: Tensor) -> Tensor:
        """The latent, or a discrete tokenizer's indices."""
        return self.encoder(video.float() / 127.5 - 1)[0]

    def decode(self, latent: Tensor) -> Tensor:
        return ((self.decoder(latent).float() + 1) * 127.5).round().clamp(0, 255).to(torch.uint8)


def cosmos(name: str, **changes: Any) -> Tokenizer:
    """By a name such as CV8x8x8-720p. `cosmos_predict1` is your own checkout, on PYTHONPATH."""
    from cosmos_predict1.tokenizer.networks import TokenizerConfigs, TokenizerModels

    settings = TokenizerConfigs[name.replace("-", "_")].value | changes
    return Tokenizer(TokenizerModels[settings["name"]].value(**settings))


def diffusers(**settings: Any) -> Tokenizer:
    """The same family as diffusers has it, with its own names for the weights."""
    from diffusers import AutoencoderKLCosmos

    class Network(AutoencoderKLCosmos):
        def encoder_jit(self) -> nn.Module:
            return nn.Sequential(self.encoder, self.quant_conv, _WithPosterior())

        def decoder_jit(self) -> nn.Module:
            return nn.Sequential(self.post_quant_conv, self.decoder)

    return Tokenizer(Network(**settings))


class _WithPosterior(nn.Module):
    """Upstream's plain autoencoders return a placeholder where a VAE has its mean and variance."""

    def forward(self, latent: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        return latent, (latent.new_zeros(1), latent.new_zeros(1))
