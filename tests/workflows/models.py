"""Modules that are hard to share, and ways to load a plain one."""

import copy

import torch
from safetensors.torch import load_file
from torch import nn


class Tagged(nn.Parameter):
    pass


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(200, 64)
        self.head = nn.Linear(64, 200)
        self.head.weight = self.embedding.weight
        self.again = self.head
        self.frozen = nn.Parameter(torch.randn(64, 64) * 0.02, requires_grad=False)
        self.tagged = Tagged(torch.rand(64, 128).bfloat16())
        self.tagged.note = "kept"
        self.convolution = nn.Conv2d(32, 32, 3).to(memory_format=torch.channels_last)
        self.norm = nn.BatchNorm1d(64)
        self.register_buffer(
            "mask", torch.ones(128, 128).tril().view(1, 128, 128), persistent=False
        )
        self.register_buffer("positions", torch.arange(8).expand(3, 8), persistent=False)
        self.register_buffer("waves", torch.randn(8, dtype=torch.complex64).conj())
        self.register_buffer("nothing", torch.empty(0, 3))
        self.register_buffer("absent", None)
        self.plain = torch.randn(64, 64)
        self.part = self.plain[8:24].t()
        self.contained = {"scales": [torch.rand(64)]}
        self.rates = [rate.item() for rate in torch.linspace(0, 0.5, 3)]

    def forward(self):
        x = self.embedding(self.positions)[0] @ self.frozen @ self.plain * self.rates[1]
        x = self.again(self.norm(x) * self.contained["scales"][0] + self.tagged[0, :64])
        image = self.convolution(self.mask[:, :32, :16].view(1, 32, 4, 4))
        return x + self.part.sum() + image.sum() + self.waves.sum().imag


class Calling(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer
        self.input = torch.randn(2, 3, 64)

    def forward(self):
        output = self.layer(self.input)
        return output[0] if isinstance(output, tuple) else output


def orthogonal():
    layer = nn.Linear(64, 128)
    nn.init.orthogonal_(layer.weight)
    return Calling(layer)


def warmed_up():
    model = Calling(nn.Sequential(nn.Linear(64, 128), nn.BatchNorm1d(3)))
    model()
    return model


@torch.inference_mode()
def converted_in_inference_mode():
    model = Calling(nn.Linear(64, 128)).double()
    model.input = model.input.to(torch.float64)
    return model


BUILDS = {
    "awkward": Awkward,
    "deep copy": lambda: copy.deepcopy(Awkward()),
    "lstm": lambda: Calling(nn.LSTM(64, 64)),
    "transformer": lambda: Calling(
        nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 2, 128), 2, enable_nested_tensor=False)
    ),
    "weight norm": lambda: Calling(nn.utils.parametrizations.weight_norm(nn.Linear(64, 128))),
    "spectral norm": lambda: Calling(nn.utils.spectral_norm(nn.Linear(64, 128))),
    "orthogonal": orthogonal,
    "warmed up": warmed_up,
    "inference mode": converted_in_inference_mode,
}


def layers():
    return nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(12)))


def loading(read, **options):
    def build(folder):
        model = layers()
        model.load_state_dict(read(folder), **options)
        return model

    return build


def from_open_file(folder):
    with (folder / "weights.pt").open("rb") as file:
        return torch.load(file, map_location=lambda storage, _: storage)


LOADERS = {
    "torch.load": loading(lambda folder: torch.load(folder / "weights.pt")),
    "legacy": loading(lambda folder: torch.load(folder / "legacy.pt")),
    "an open file, assigned": loading(from_open_file, assign=True),
    "safetensors": loading(lambda folder: load_file(folder / "weights.safetensors")),
    "converted": lambda folder: LOADERS["safetensors"](folder).half().float(),
}
