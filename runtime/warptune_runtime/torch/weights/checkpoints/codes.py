"""Unpacks integer codes. Faults are `ValueError`s, to which the loader adds the layer's name."""

import torch

from warptune_runtime.torch.weights.matrix import QuantisedWeights


def check_group(size: int | None) -> int | None:
    """Returns None for one scale to a row, which makers also write as -1 or 0."""
    if size is None or size in (-1, 0):
        return None
    if size < 0 or size % 16:
        raise ValueError(f"group_size {size} is not supported, only multiples of 16")
    return size


def unpack(words: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    """Returns the first `count` codes in each row of `words`, lowest bits first, as uint8."""
    codes = words.reshape(-1).view(torch.uint8).view(len(words), -1)
    if bits == 4:
        pairs = codes.new_empty(*codes.shape, 2)
        torch.bitwise_and(codes, 15, out=pairs[..., 0])
        torch.bitwise_right_shift(codes, 4, out=pairs[..., 1])
        codes = pairs.flatten(1)
    return codes[:, :count]


def check_middle(zeros: torch.Tensor, bits: int) -> None:
    middle = 2 ** (bits - 1)
    if len(others := zeros[zeros != middle]):
        raise ValueError(
            f"the config says that it is symmetric, but it has a zero point of {int(others[0])}, not {middle}"
        )


def order_by_group(g_idx: torch.Tensor, size: int | None) -> torch.Tensor:
    """Returns the features, group by group. `g_idx` has each one's group."""
    k = len(g_idx)
    groups, order = g_idx.long().sort(stable=True)
    if not torch.equal(groups, torch.arange(k, device=g_idx.device) // (size or k)):
        raise ValueError(f"its g_idx does not give each group {size or k} features")
    return order


def integers(
    bits: int,
    size: int | None,
    codes: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor | None,
    g_idx: torch.Tensor | None = None,
) -> QuantisedWeights:
    """Takes unsigned codes, and may overwrite them. Zero points that are all in the middle are dropped."""
    middle, order = 2 ** (bits - 1), None
    if g_idx is not None:
        by_group = order_by_group(g_idx, size)
        if not torch.equal(by_group, torch.arange(len(g_idx), device=g_idx.device)):
            codes, order = codes[:, by_group], by_group.int()
    if zeros is None or bool((zeros == middle).all()):
        return QuantisedWeights(f"int{bits}", size, codes.sub_(middle).view(torch.int8), scales, None, order)
    return QuantisedWeights(f"uint{bits}", size, codes, scales, zeros, order)
