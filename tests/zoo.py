"""Small models for the tests. A test's project gets a copy of this file as its model.py."""

import torch
from torch import nn


def python_only():
    """No compiler takes this, so a model that calls it can only be traced."""
    try:
        return 1
    except ValueError:
        return 0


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
        return self.fc(x) * 2 if x.shape[1] > 40 and python_only() else self.fc(x)


class BakedValue(Plain):
    def forward(self, x):
        return self.fc(x) * float(x.abs().max()) * python_only()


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


class Stage(nn.Module):
    def forward(self, x):
        return x * 2 if x.shape[1] == 1234 * python_only() else x


class InnerBranch(Plain):
    """Wrong at two sizes among thousands, in a sub-module, by a size that it sees after a stride."""

    def __init__(self):
        super().__init__()
        self.stage = Stage()

    def forward(self, x):
        return self.stage(self.fc(x[:, ::2]))


class Loud(Plain):
    def forward(self, x):
        return self.fc(x / (x.abs().max() / 10).clamp(min=1))


class Logs(Plain):
    def forward(self, x):
        self.last_length = len(x[0]) * python_only()
        return self.fc(x)


class Rescales(Plain):
    def forward(self, x):
        if x.abs().max() > 100:
            x = x / 255
        return self.fc(x)


class Crops(Plain):
    def forward(self, x):
        if x.shape[1] > 20 * python_only():
            x = x[:, :20]
        return self.fc(x).sum(1)


class DropsOut(Plain):
    def forward(self, x):
        return nn.functional.dropout(self.fc(x), 0.1, training=True)


class Samples(Plain):
    def forward(self, x):
        mean = self.fc(x)
        return {"sample": mean + 0.5 * torch.randn_like(mean), "mean": mean}


class Counting(Plain):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return self.fc(x) + self.calls


class Diverged(Plain):
    def __init__(self):
        super().__init__()
        self.fc.bias.data[0] = float("inf")


class Norm(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale

    def forward(self, x):
        x = x * self.scale
        return x / ((x * x).sum(-1, keepdim=True) + 1e-30).sqrt()


class LargeInside(Plain):
    scale = 3000.0

    def __init__(self):
        super().__init__()
        self.norm, self.head = Norm(self.scale), nn.Linear(8, 8)

    def forward(self, x):
        return self.head(self.norm(self.fc(x)))


class SmallInside(LargeInside):
    scale = 1e-5


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(8, 6, num_layers=2, batch_first=True)

    def forward(self, x, state):
        return self.gru(x, state)

    def last(self, x):
        return self.gru(x)[0][:, -1].reshape(len(x), -1)


class Packed(Stateful):
    def forward(self, x, lengths):
        assert lengths.max() == x.shape[1]
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
        return self.gru(packed)[1][-1]


class Lengths(Plain):
    def forward(self, x, lengths):
        return self.fc(x).gather(1, (lengths - 1)[:, None, None].expand(-1, 1, 8))


def full_lengths(batch, seq):
    return {"lengths": torch.full([batch], seq)}


class Structured(Plain):
    def forward(self, batch, pair, extra=None):
        assert (batch["mode"], pair[1], extra) == ("eval", 3, None)
        return self.fc(batch["video"]) * pair[0][:, None, None] * pair[1]


class Perceptron(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 32))
        self.blocks = nn.ModuleList([nn.Linear(32, 16)])
        self.head, self.norm, self.idle = nn.Linear(16, 8), nn.LayerNorm(8), nn.Linear(8, 8)

    def forward(self, x):
        return self.norm(self.head(self.blocks[0](self.layers(x))))


class ProductOverRows(nn.Module):
    """Rows are independent in PyTorch, but a product sums over them, and int8 scales what it sums."""

    def __init__(self):
        super().__init__()
        self.mixer = nn.Parameter(torch.eye(2))

    def forward(self, x):
        pairs = nn.functional.pad(x, (0, 0, 0, x.shape[0] % 2)).t().reshape(-1, 2)
        return (pairs @ self.mixer).reshape(8, -1).t()[: x.shape[0]]


class StockEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2, nn.LayerNorm(8))
        self.encoder.norm.bias.data.normal_()

    def forward(self, x, mask):
        return self.encoder(x, src_key_padding_mask=mask)


class Halves(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

    @torch.jit.export
    def encode(self, x):
        return self.first(x)

    @torch.jit.export
    def decode(self, x):
        return self.second(x)

    def forward(self, x):
        return self.decode(self.encode(x))


class Scorer(Tied):
    def forward(self, ids, gain):
        logits = super().forward(ids) * gain[:, None, None]
        return logits, logits.amax((1, 2))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(8, 5, num_layers=2, batch_first=True)
        self.start = nn.Parameter(torch.randn(2, 1, 5))

    def forward(self, x, h, c):
        y, (h, c) = self.lstm(x, (h, c))
        return y, h, c


class Remembering(Plain):
    """Attends to all that it has seen, and counts its calls."""

    def forward(self, x, memory, count):
        memory = torch.cat([memory, x], 1)
        return (x @ memory.transpose(1, 2)).softmax(-1) @ memory + count[:, None, None] / 50, memory, count + 1


class Accumulating(Plain):
    def forward(self, x, total):
        return total + x / 8, total + x / 8


class Strided(Plain):
    def forward(self, x, skip, mask):
        return x[:, 3::4] + skip, mask.sum(1)


class Cancelling(nn.Module):
    """`down` takes the difference of two large values, which any rounding before it spoils."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8, bias=False)
        self.wide = nn.Sequential(nn.Linear(8, 64), nn.Linear(64, 64), nn.Linear(64, 8))
        self.up.bias.data.fill_(300)
        self.down.weight.data[:, 8:] = -self.down.weight.data[:, :8]

    def forward(self, x):
        return self.wide(self.down(self.up(x)))


class LargeStream(nn.Module):
    """Its residual stream is too large for fp16, as T5's is."""

    def __init__(self):
        super().__init__()
        self.first, self.grow, self.norm = nn.Linear(8, 8), nn.Linear(8, 8), nn.LayerNorm(8)
        self.grow.weight.data *= 1e6

    def forward(self, x):
        return self.norm(x + self.grow(self.first(x)))


class SmallConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3, groups=2))
        self.head = nn.Linear(16, 16)
        self.body[1].weight.data.normal_()

    def forward(self, x):
        return self.head(self.body(x).mean([2, 3]))


class Outlier(Plain):
    """Its first channel is meant for values 300 times as large as the others."""

    def __init__(self):
        super().__init__()
        self.fc.weight.data[:, 0] /= 300

    def forward(self, x):
        return self.fc(x)


class NearTies(Plain):
    def __init__(self):
        super().__init__()
        self.fc.weight.data = self.fc.weight.data[:1] + self.fc.weight.data / 1000
        self.fc.bias.data.fill_(1)

    def forward(self, x):
        return self.fc(x)


class Detector(Plain):
    """Returns the steps whose first value is positive, as a detector returns what it has found."""

    def forward(self, x):
        return self.fc(x)[:, x[0, :, 0] > 0, :4]
