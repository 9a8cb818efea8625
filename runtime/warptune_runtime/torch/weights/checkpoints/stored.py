"""Where each module's tensors lie in a checkpoint's files."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from warptune_runtime.errors import CheckpointError

_STACKED = re.compile(r"(.*\.(?:gate_up|up|down)_proj)(?:_(\w+))?")
_IN_A_STACK = {None: "weight", "blocks": "weight_blocks", "scales": "weight_scales", "scale": "weight_scale"}
_MARKERS = {"qweight", "weight_packed", "weight_blocks", "weight_scale", "weight_scale_inv"}
_PLAIN = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz, "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8,
    "U64": torch.uint64, "U32": torch.uint32, "U16": torch.uint16, "U8": torch.uint8,
    "BOOL": torch.bool, "C64": torch.complex64,
}  # fmt: skip
_LENGTH_BYTES = 8


class Place(NamedTuple):
    """One tensor in a file."""

    path: Path
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * int(self.dtype.itemsize)

    def at(self, index: int) -> "Place":
        """Returns one slice along the first axis."""
        return self._replace(offset=self.offset + index * self.nbytes // self.shape[0], shape=self.shape[1:])

    def read(self, device: torch.device) -> torch.Tensor:
        """Copies the tensor, because the pages of a mapped file would stay in memory beside the result."""
        data = torch.empty(self.nbytes, dtype=torch.uint8, device="cpu")
        with self.path.open("rb") as file:
            file.seek(self.offset)
            if file.readinto(data.numpy().data) != self.nbytes:
                raise ValueError(f"{self.path.name} was cut short while it was read")
        return data.view(self.dtype).reshape(self.shape).to(device)


@dataclass
class Stored:
    """A module, or with `is_stacked` one projection of all of a layer's experts."""

    prefix: str
    is_stacked: bool
    places: dict[str, Place]
    """By the name that each tensor would have in a linear layer."""

    @property
    def is_quantised(self) -> bool:
        """Codes that have lost their scale count too, so that they are not taken for weights."""
        weight = self.places.get("weight")
        return bool(self.places.keys() & _MARKERS or (weight and weight.dtype not in _PLAIN))

    def read(self, device: torch.device) -> dict[str, torch.Tensor]:
        return {name: place.read(device) for name, place in self.places.items()}

    @property
    def nbytes(self) -> int:
        return sum(place.nbytes for place in self.places.values())


def stored_modules(paths: Sequence[str]) -> list[Stored]:
    """A module may straddle two shards."""
    modules: dict[tuple[str, bool], dict[str, Place]] = defaultdict(dict)
    for path in paths:
        for key, place in _places(Path(path)):
            prefix, _, name = key.rpartition(".")
            if stacked := _STACKED.fullmatch(key):
                prefix, name = stacked[1], _IN_A_STACK.get(stacked[2], stacked[2])
                name = "weight_scale_inv" if name == "scale_inv" else name
            if modules[prefix, bool(stacked)].setdefault(name, place) != place:
                raise CheckpointError(f"it has {key} twice")
    return [Stored(*module, places) for module, places in modules.items()]


def _places(path: Path) -> Iterator[tuple[str, Place]]:
    try:
        # This checks the header against the file, but does not tell where the tensors are.
        with safe_open(path, "pt"), path.open("rb") as file:
            length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
            header = json.loads(file.read(length))
    except SafetensorError as error:
        raise CheckpointError(f"{path.name} is damaged: {error}") from None
    header.pop("__metadata__", None)
    for key, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise CheckpointError(f"{key} has the dtype {entry['dtype']}, which is not supported")
        offset = _LENGTH_BYTES + length + entry["data_offsets"][0]
        yield key, Place(path, offset, _DTYPES[entry["dtype"]], tuple(entry["shape"]))
