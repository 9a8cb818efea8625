"""What the makers' formats have in common. Faults are `ValueError`s, to which the loader adds the layer."""

from collections.abc import Collection, Mapping
from typing import Any, Protocol

import torch

from warptune_runtime.torch.weights.matrix import QuantisedWeights

Settings = Mapping[str, Any]
Tensors = dict[str, Any]


class Scheme(Protocol):
    """A maker's format. It is made from a `quantization_config`, and refuses one that it cannot run."""

    markers: tuple[str, ...]
    """Every quantised layer has a tensor of one of these names."""
    activations: str | None
    """What else the checkpoint would have quantised as it runs, which no kernel does."""
    in_blocks: bool
    """Whether it has block-scaled FP8 layers, whose activations the kernels do quantise."""

    def read(self, tensors: Tensors, n: int, k: int) -> QuantisedWeights:
        """Removes from `tensors` each one that it has understood."""


def take(tensors: Tensors, name: str, *shape: int | None) -> Any:
    """An extent of None may have any size."""
    if name not in tensors:
        raise ValueError(f"it has no {name}")
    found = tensors[name].shape
    if shape and (
        len(found) != len(shape) or any(a not in (None, b) for a, b in zip(shape, found, strict=True))
    ):
        wanted = ", ".join("any" if extent is None else str(extent) for extent in shape)
        raise ValueError(f"its {name} has shape {list(found)}, where the config implies [{wanted}]")
    return tensors.pop(name)


def check_bits(bits: Any) -> int:
    if bits not in (4, 8):
        raise ValueError(f"{bits}-bit weights are not supported, only 4-bit and 8-bit")
    return int(bits)


def check_group(size: Any) -> int | None:
    """None for one scale to a row, which makers also write as -1."""
    if size is None or size in (-1, 0):
        return None
    if size < 0 or size % 16:
        raise ValueError(f"group_size {size} is not supported, only multiples of 16")
    return int(size)


def bits_of(words: Any, count: int) -> int:
    """The width of the `count` codes in each row of `words`."""
    word_bits = 8 * words.element_size()
    fitting = [bits for bits in (4, 8, 2, 3, 5, 6, 7, 1) if -(-count * bits // word_bits) == words.shape[1]]
    if not fitting:
        raise ValueError(f"{words.shape[1]} words cannot hold the {count} codes that the config implies")
    return check_bits(fitting[0])


def unpack(words: Any, bits: int, count: int) -> Any:
    """The first `count` codes in each row of `words`, lowest bits first, as uint8."""
    if words.is_floating_point():
        raise ValueError(f"its packed codes are {words.dtype}, not integers")
    codes = words.reshape(-1).view(torch.uint8).view(len(words), -1)
    if bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(1)
    if codes.shape[1] < count:
        raise ValueError(f"a packed row has {codes.shape[1]} codes, where the config implies {count}")
    return codes[:, :count]


def group_size(k: int, groups: int, declared: Collection[int | None]) -> int | None:
    """Which of the config's sizes this layer has."""
    if groups == 1:
        return None
    fitting = [size for size in set(declared) if size and -(-k // size) == groups]
    if len(fitting) != 1:
        sizes = ", ".join(sorted({str(size or -1) for size in declared}))
        raise ValueError(f"its {groups} groups of {k} features do not fit one group_size among {sizes}")
    return fitting[0]


def by_row(values: Any, n: int, heights: Collection[int]) -> Any:
    """A whole tensor, or a block of rows, may share its scales."""
    if values.numel() == 1:
        return values.reshape(1, 1).expand(n, 1)
    if values.dim() == 2 and len(values) == n:
        return values
    fitting = [height for height in heights if values.dim() == 2 and -(-n // height) == len(values)]
    if len(fitting) != 1:
        raise ValueError(f"scales of shape {list(values.shape)} do not fit its {n} rows")
    return values.repeat_interleave(fitting[0], dim=0)[:n]


def integers(
    bits: int, size: int | None, codes: Any, scales: Any, zeros: Any, g_idx: Any = None
) -> QuantisedWeights:
    """From unsigned codes. Zero points that are absent or all in the middle are not stored."""
    middle, order = 2 ** (bits - 1), None
    if g_idx is not None:
        k = codes.shape[1]
        in_turn = torch.arange(k, device=codes.device) // (size or k)
        if not torch.equal(g_idx.long(), in_turn):
            groups, order = g_idx.long().sort(stable=True)
            if not torch.equal(groups, in_turn):
                raise ValueError(f"its g_idx does not give each group {size or k} features")
            codes, order = codes[:, order], order.int()
    if zeros is None or bool((zeros == middle).all()):
        return QuantisedWeights(f"int{bits}", size, (codes - middle).view(torch.int8), scales, None, order)
    return QuantisedWeights(f"uint{bits}", size, codes, scales, zeros, order)
