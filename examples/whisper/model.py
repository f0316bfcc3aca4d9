"""Whisper as two methods that take and return tensors only."""

import torch
from transformers import WhisperForConditionalGeneration


class Whisper(torch.nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.whisper = WhisperForConditionalGeneration.from_pretrained(name, use_safetensors=True)

    def encode(self, features: torch.Tensor) -> torch.Tensor:
        return self.whisper.model.encoder(features).last_hidden_state

    def next_token(self, tokens: torch.Tensor, audio: torch.Tensor) -> torch.Tensor:
        """The logits of the token that follows `tokens`."""
        decoded = self.whisper.model.decoder(input_ids=tokens, encoder_hidden_states=audio, use_cache=False)
        return self.whisper.proj_out(decoded.last_hidden_state[:, -1])
