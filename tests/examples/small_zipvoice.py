"""A small model with ZipVoice's contract, and with its trap: a cached position table that ends at 1000 frames."""

import torch
from torch import nn


def waves(positions: torch.Tensor, width: int) -> torch.Tensor:
    return torch.sin(positions[:, None] / torch.arange(1, width + 1, device=positions.device))


class CachedPositions(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.width, self.table = width, waves(torch.arange(1000), width)

    def extend_pe(self, like: torch.Tensor):
        if self.table.size(0) < like.size(0):
            self.table = waves(torch.arange(like.size(0)), self.width)

    def forward(self, hidden):
        self.extend_pe(hidden[0])
        return hidden + self.table[: hidden.size(1)].to(hidden.dtype)


class Decoder(nn.Module):
    def __init__(self, features, width, guided):
        super().__init__()
        self.enter, self.leave = nn.Linear(3 * features, width), nn.Linear(width, features)
        self.positions, self.mix = CachedPositions(width), nn.Conv1d(width, width, 5, padding=2)
        self.time, self.guidance = nn.Linear(1, width), nn.Linear(1, width) if guided else None

    def forward(self, x, t, padding_mask, guidance_scale=None):
        hidden = self.positions(self.enter(x)) + self.time(t[:, None, None])
        if self.guidance:
            hidden = hidden + self.guidance(guidance_scale[:, None, None])
        mixed = self.mix(hidden.masked_fill(padding_mask[..., None], 0).transpose(1, 2))
        return self.leave(mixed.transpose(1, 2).tanh())


class ZipVoice(nn.Module):
    distilled = False

    def __init__(self, feat_dim, fm_decoder_dim, vocab_size, pad_id):
        super().__init__()
        self.embed = nn.Embedding(vocab_size, 4, padding_idx=pad_id)
        self.fm_decoder = Decoder(feat_dim, fm_decoder_dim, self.distilled)

    @property
    def solver(self):
        return self

    def sample(self, x, text, speech, mask, num_step, guidance_scale, t_shift):
        even = torch.linspace(0, 1, num_step + 1)  # in fp32, as upstream's: the rounding decides `late`
        times = (t_shift * even / (1 + (t_shift - 1) * even)).tolist()
        for step in range(num_step):
            t, scale = (torch.full([len(x)], value) for value in (times[step], guidance_scale))
            velocity = self.fm_decoder(torch.cat([x, text, speech], 2), t, mask, scale)
            if not self.distilled:
                late = times[step] > 0.5
                bare = self.fm_decoder(torch.cat([x, text * 0, speech * (not late)], 2), t, mask)
                velocity = torch.lerp(bare, velocity, 1 + guidance_scale * (2 - late))
            x = x + velocity * (times[step + 1] - times[step])
        return x


class ZipVoiceDistill(ZipVoice):
    distilled = True


def convert_scaled_to_non_scaled(decoder, inplace, is_onnx):
    decoder.positions = torch.jit.script(decoder.positions)
    return decoder
