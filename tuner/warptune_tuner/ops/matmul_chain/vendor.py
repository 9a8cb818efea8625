"""The vendor's way to compute a `matmul_chain`."""

from collections.abc import Sequence

from warptune_schemas import dtypes
from warptune_schemas.workload import MatmulChain, Workload
from warptune_tuner.measure.cuda.gpu import Memory
from warptune_tuner.measure.cuda.tensors import Rotation
from warptune_tuner.measure.cuda.vendor.race import Race, Vendor, with_fields
from warptune_tuner.measure.cuda.vendor.ways import Way


def _ways(race: Race, chain: MatmulChain, _: Sequence[int]) -> list[Way]:
    """Layer by layer, each in its fastest way."""
    layers = [chain.layer(index) for index in range(len(chain.layers))]
    best = {layer: race.fastest(layer, Rotation(race.gpu, layer)) for layer in set(layers)}
    if not all(best.values()):
        return []
    between = [Memory(layer.output.bytes_at(chain.m)) for layer in layers[:-1]]

    def call(addresses: Sequence[int]) -> None:
        activations = [addresses[0], *(memory.address for memory in between), addresses[-1]]
        scales = addresses[1 + len(layers) : -1]
        for index, layer in enumerate(layers):
            operands = activations[index], addresses[1 + index], *scales[index : index + 1]
            best[layer][0].call([*operands, activations[index + 1]])

    return [Way("cuBLASLt, layer by layer", call)]


def _in_bytes(chain: MatmulChain) -> tuple[Workload, str]:
    """No library multiplies 4-bit values, so int8 stands in."""
    return (with_fields(chain, dtype="int8"), " (int8)") if dtypes.is_subbyte(chain.dtype) else (chain, "")


VENDOR = Vendor(_ways, stand_in=_in_bytes)
