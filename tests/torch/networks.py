"""ResNet-50, a U-Net and one Llama-style block, with random weights."""

import torch
from torch import nn
from torch.nn import functional


def _conv_norm(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs, momentum=None))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.reduce = _conv_norm(inputs, width, 1)
        self.mix = _conv_norm(width, width, 3, stride)
        self.expand = _conv_norm(width, 4 * width, 1)
        self.shortcut = nn.Identity() if inputs == 4 * width else _conv_norm(inputs, 4 * width, 1, stride)
        self.relu = nn.ReLU(inplace=True)
        # At full scale, random blocks amplify any rounding difference as a trained network does not.
        nn.init.constant_(self.expand[1].weight, 0.2)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        out = self.expand(self.relu(self.mix(self.relu(self.reduce(x)))))
        out += self.shortcut(x)
        return self.relu(out)


def resnet(depths: tuple[int, ...] = (3, 4, 6, 3), width: int = 64) -> nn.Sequential:
    """ResNet-50 by default, in the form that strides in its 3x3 convolutions."""
    layers = [_conv_norm(3, width, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    channels = width
    for stage, depth in enumerate(depths):
        for block in range(depth):
            layers.append(Bottleneck(channels, width << stage, 2 if stage and not block else 1))
            channels = 4 * (width << stage)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))


class UNet(nn.Module):
    """That of Ronneberger et al., with padding and batch normalisation, as it is used today."""

    def __init__(self, width: int = 64, depth: int = 4) -> None:
        super().__init__()
        widths = [width << level for level in range(depth + 1)]
        self.down = nn.ModuleList(map(self._pair, [3, *widths], widths))
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * each, each, 2, 2) for each in widths[-2::-1])
        self.merge = nn.ModuleList(self._pair(2 * each, each) for each in widths[-2::-1])
        self.head = nn.Conv2d(width, 2, 1)

    @staticmethod
    def _pair(inputs: int, outputs: int) -> nn.Sequential:
        return nn.Sequential(
            _conv_norm(inputs, outputs, 3), nn.ReLU(), _conv_norm(outputs, outputs, 3), nn.ReLU()
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skipped = []
        for level, pair in enumerate(self.down):
            skipped.append(x := pair(functional.max_pool2d(x, 2) if level else x))
        for up, merge, skip in zip(self.up, self.merge, skipped[-2::-1], strict=True):
            x = merge(torch.cat([skip, up(x)], 1))
        return self.head(x)


class LlamaBlock(nn.Module):
    """By default, with the sizes of Llama 3 8B. It attends within its input, and has no cache."""

    def __init__(self, tokens: int, width: int = 4096, hidden: int = 14336, head: int = 128) -> None:
        super().__init__()
        self.head, self.sizes = head, (width, width // 4, width // 4)
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5)
        self.qkv = nn.Linear(width, sum(self.sizes), bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.gate, self.up = nn.Linear(width, hidden, bias=False), nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)
        angles = torch.outer(torch.arange(tokens), 500_000.0 ** -(torch.arange(0, head, 2) / head))
        self.register_buffer("cos", angles.cos().repeat(1, 2))
        self.register_buffer("sin", angles.sin().repeat(1, 2))

    def _heads(self, x: torch.Tensor) -> torch.Tensor:
        return x.unflatten(-1, (-1, self.head)).transpose(1, 2)

    def _rotate(self, x: torch.Tensor) -> torch.Tensor:
        first, second = x.chunk(2, -1)
        return x * self.cos + torch.cat((-second, first), -1) * self.sin

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).split(self.sizes, -1)
        q, k, v = self._rotate(self._heads(q)), self._rotate(self._heads(k)), self._heads(v)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))
