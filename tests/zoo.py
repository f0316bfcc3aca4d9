"""Small models for the tests. A test's project gets a copy of this file as its model.py."""

import torch
from torch import nn


class Plain(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.fc = nn.Linear(8, width)

    def forward(self, x):
        return self.fc(x).tanh()


class Normed(Plain):
    def __init__(self):
        super().__init__()
        self.norm, self.drop = nn.BatchNorm1d(8), nn.Dropout(0.5)
        self.norm.running_mean.normal_()

    def forward(self, x):
        return self.drop(self.norm(self.fc(x).transpose(1, 2)))


class Codec(nn.Module):
    """Halves of different sizes, whose latent is half as long as the input."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.Conv1d(3, 4, 2, stride=2)
        self.decoder = nn.ConvTranspose1d(4, 3, 2, stride=2)
        self.ballast = nn.Linear(512, 512)

    def decoder_jit(self):
        return nn.Sequential(self.decoder, nn.Tanh())

    def decode(self, latent, gain):
        signal = self.decoder(latent) * gain[:, None, None]
        return {"signal": signal, "energy": signal.square().mean((1, 2))}


class Pixels(Plain):
    def forward(self, x):
        return self.fc(x.float() / 255)


class Masked(Plain):
    def forward(self, x, t, mask):
        hidden = (self.fc(x) * t[:, None, None]).masked_fill(mask[..., None], 0.0)
        return hidden, hidden.mean((1, 2)), mask.sum(1)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, 8), nn.Linear(8, 50, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.embed(ids))


class Positions(Plain):
    def forward(self, x):
        return self.fc(x) + torch.arange(x.shape[1], device=x.device).cos()[:, None]


class Awkward(Plain):
    """A scalar in, a scalar out, an input that is never used, and one that is overwritten."""

    def forward(self, x, scale, unused):
        return self.fc(x.mul_(2)) * scale, x.abs().sum()


class LongBranch(Plain):
    def forward(self, x):
        return self.fc(x) * 2 if x.shape[1] > 40 else self.fc(x)


class BakedValue(Plain):
    def forward(self, x):
        return self.fc(x) * float(x.abs().max())


class MixesRows(Plain):
    def forward(self, x):
        return self.fc(x).cumsum(0)


class TimeFirst(Plain):
    def forward(self, x):
        return self.fc(x).transpose(0, 1)


class Overflows(Plain):
    """In half precision the squares overflow, and the result is a finite, wrong zero."""

    def forward(self, x):
        hidden = self.fc(x) * 3000
        return hidden / (hidden * hidden).sum(-1, keepdim=True).sqrt()


class Selects(Plain):
    """The output's length depends on the data."""

    def forward(self, x):
        return x[x > 0]
