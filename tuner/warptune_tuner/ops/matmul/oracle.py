"""The reference of a `matmul` on a GPU."""

from collections.abc import Sequence

from warptune_schemas import dtypes
from warptune_schemas.workload import Matmul
from warptune_tuner.measure.cuda.draws import product_draws
from warptune_tuner.measure.cuda.expectation import DeviceReference, Expectation, in_bands
from warptune_tuner.measure.cuda.gpu import Gpu, Memory
from warptune_tuner.measure.cuda.tasks import Task, through_fp8, through_row_codes, type_code, with_operands
from warptune_tuner.measure.cuda.weights import dequantised


def matmul_task(workload: Matmul, inputs: Sequence[int], exact: bool) -> Task:
    (_, m, n, k), dtype, columns = workload.extents, workload.dtype, workload.output.shape[-1]
    pitch = -(-k * dtypes.BITS[dtype] // 32) * 32 // dtypes.BITS[dtype] if dtypes.is_subbyte(dtype) else k
    a_row, a_k = (pitch, 1) if workload.a_layout == "mk" else (1, m)
    b_row, b_k = (pitch, 1) if workload.b_layout == "nk" else (1, n)
    task = Task(m=m, n=columns, channels=k, is_xor=dtype == "int1" and workload.bit_op == "xor")
    task.size = task.outputs = task.taps = task.stride = task.dilation = (1, 1)
    task.a_strides, task.b_strides = (m * pitch, a_row, 0, 0, a_k), (n * pitch, b_row, 0, b_k)
    task.wide_strides, task.out_strides = ((m * width, width, 0, 1) for width in (n, columns))
    with_operands(task, workload, inputs, exact)
    task.a_type = type_code(workload.quantise_from or dtype)
    return task


def _plain_inputs(
    gpu: Gpu, workload: Matmul, inputs: Sequence[int], exact: bool
) -> tuple[list[Memory], list[int]]:
    """The inputs with weights dequantised and parts joined, after the memory that this takes."""
    wide = {at: dequantised(gpu, layout, exact, part=at - 1) for at, layout in workload.prepared.items()}
    sizes = [argument.bytes_at(0) for argument in workload.dequantised().inputs]
    held, addresses = [], []
    for places in workload.input_places:
        sources = [wide[at].address if at in wide else inputs[at] for at in places]
        if len(places) == 1:
            held += [wide[at] for at in places if at in wide]
            addresses += sources
            continue
        held.append(Memory(sum(sizes[at] for at in places)))
        addresses.append(held[-1].address)
        for at, source in zip(places, sources, strict=True):
            gpu.copy(held[-1].address + sum(sizes[places[0] : at]), source, sizes[at])
        gpu.synchronize()
    return held, addresses


def _expectation(gpu: Gpu, workload: Matmul, inputs: Sequence[int], exact: bool) -> Expectation:
    held, inputs = _plain_inputs(gpu, workload, inputs, exact)
    task = matmul_task(workload.joined(), inputs, exact)
    if workload.quantises_rows:
        held.append(through_row_codes(gpu, task, inputs[2] if workload.fixed_scale else 0))
    elif workload.quantise_from:
        held.append(through_fp8(gpu, task, workload.max_size))
    return in_bands(gpu, workload, [task], held)


ORACLE = DeviceReference(product_draws, _expectation)
