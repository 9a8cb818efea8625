"""Kernels compiled for real cards, and read back as machine code. No GPU is needed."""

import importlib.util
import os
import random
import re
import shutil
import subprocess
from itertools import product
from pathlib import Path
from typing import get_args

import pytest
from tests.cuda.cases import DIRECTED, attention, case, chain, conv, matmul, quantised, wgrad
from tests.cuda.harness import BY_NAME, first_legal, plan_of
from tests.cuda.hazards import hazards
from tests.cuda.racing import earlier_bundle, one_row_past_a_fragment
from tests.random_cases import KINDS, LLM_KINDS, random_schedule, random_workload

from warptune_runtime.verification.verdicts import verdicts
from warptune_schemas import dtypes
from warptune_tuner.kernels.cuda import toolchain
from warptune_tuner.kernels.cuda.arch import reference_device
from warptune_tuner.kernels.cuda.build import build
from warptune_tuner.kernels.cuda.codegen import device_source
from warptune_tuner.measure.cuda import timer

H100 = reference_device("sm_90")
ARCHS = ("sm_80", "sm_86", "sm_89", "sm_100", "sm_120")
WEIGHT_FORMATS = ("uint8", "int4", "int8", "float8_e4m3fn", "mxfp4", "nvfp4")


def tool(name):
    roots = importlib.util.find_spec("nvidia").submodule_search_locations
    found = [path for root in roots for path in Path(root).glob(f"*/bin/{name}")] or [shutil.which(name)]
    return Path(found[0] or pytest.skip(f"{name} is not installed"))


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def sass_of(cubin):
    environment = os.environ | {"NVDISASM_PATH": str(tool("nvdisasm").parent)}
    return output_of(tool("cuobjdump"), "-sass", cubin, env=environment)


@pytest.fixture
def compiled(tmp_path):
    def machine_code(plans, arch):
        """Of each kernel, with ptxas's report on all."""
        source = device_source([plan.program() for plan in plans], arch)
        cubin, log = toolchain.compile_cubin(source, arch, ["--ptxas-options=-v"])
        (tmp_path / "kernel.cubin").write_bytes(cubin)
        listing = sass_of(tmp_path / "kernel.cubin")
        assert not hazards(listing)
        return [
            part for part in listing.split("Function : ")[1:] if not part.startswith("warptune_prep")
        ], log

    return machine_code


def assert_no_spills(log):
    assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}, log


@pytest.mark.parametrize(
    ("workload", "instruction"),
    [
        (matmul(4096, 4096, 4096), r"HGMMA\.\w+\.F32 "),
        (matmul(4096, 4096, 4096, "bfloat16", steps="bias gelu", b_layout="kn"), r"HGMMA\.\w+\.F32\.BF16"),
        (matmul(2048, 2048, 2048, "tfloat32"), r"HGMMA\.\w+\.F32\.TF32"),
        (matmul(260, 4096, 4096, "int8"), r"IGMMA\.\w+\.S8\.S8"),
        (matmul(16, 4096, 4096, "uint8"), r"IGMMA\.\w+\.U8\.U8"),
        (matmul(4096, 4096, 4096, "int4"), r"IGMMA\.\w+\.S8\.S8"),
        (matmul(4096, 4096, 4096, "float8_e4m3fn", steps="scale"), r"QGMMA\.\w+\.F32\.E4M3"),
        (matmul(4096, 4096, 4096, "int1"), r"BGMMA\.\w+\.AND"),
        (conv((32, 56, 56), (64, 64), 3, steps="bias relu", padding=1), "HGMMA"),
    ],
    ids=lambda value: "" if isinstance(value, str) else str(value),
)
def test_the_best_hopper_seed_keeps_the_tensor_cores_fed(compiled, workload, instruction):
    (code,), log = compiled([plan_of(workload, first_legal("wgmma", workload, H100), H100)], "sm_90")
    assert re.search(instruction, code)
    assert "UTMALDG" in code or workload.dtype == "int4"
    assert "serialized" not in log, log
    assert_no_spills(log)


@pytest.mark.parametrize(("kernel", "stride", "layout"), [(7, 2, "nhwc"), (3, 2, "nchw"), (3, 1, "nhwc")])
def test_the_best_seed_of_a_stem_copies_only_its_filter(compiled, kernel, stride, layout):
    fields = {"stride": stride, "padding": kernel // 2, "layout": layout}
    workload = conv((32, 224, 224), (3, 64), kernel, steps="batch_norm relu", **fields)
    schedule = first_legal("wgmma", workload, H100)
    plan = plan_of(workload, schedule, H100)
    assert schedule["fold"] == "shared" and plan.program().workspace_bytes < 2**15
    _, log = compiled([plan], "sm_90")
    assert "serialized" not in log, log
    assert_no_spills(log)


@pytest.mark.parametrize("m", [16, 1024])
@pytest.mark.parametrize(
    "fields",
    [
        {"parts": (4104, 1024, 1016)},
        {"parts": (3072, 3072), "steps": "swiglu"},
        {"parts": (4104, 1024, 1016), "weight_dtype": "uint4", "group_size": 128, "steps": "bias"},
    ],
    ids=["straddled", "gate", "uint4"],
)
def test_parts_are_read_where_they_lie_in_one_launch(compiled, m, fields):
    workload = matmul(m, 6144, 1024, "bfloat16", **fields)
    plan = plan_of(workload, first_legal("wgmma", workload, H100), H100)
    (code,), log = compiled([plan], "sm_90")
    assert (len(plan.program().launches), plan.program().workspace_bytes) == (1, 0)
    # A tensor map that was copied to the stack would be no use to TMA.
    assert set(re.findall(r"(\d+) bytes stack", log)) == {"0"} and "serialized" not in log, log
    if not workload.weights:
        assert code.index("UTMAPF") < code.index("UTMALDG")
    a100 = reference_device("sm_80")
    assert_no_spills(compiled([plan_of(workload, first_legal("mma", workload, a100), a100)], "sm_80")[1])


@pytest.mark.parametrize("k", [1400, 1404, 1402])
def test_rows_that_split_sectors_load_by_cp_async_in_one_launch(compiled, k):
    workload = matmul(4096, 4096, k)
    schedule = first_legal("wgmma", workload, H100, cp_async="both")
    (code,), log = compiled([plan_of(workload, schedule, H100)], "sm_90")
    assert "LDGSTS" in code and "UTMALDG" not in code
    assert "serialized" not in log, log
    assert_no_spills(log)


def test_fp8_keeps_the_multiply_of_each_row_block(compiled):
    """ptxas 13.0 dropped the first of two multiplies into the same registers."""
    (code,), _ = compiled(DIRECTED["wgmma-fp8-one-step"].plans, "sm_90")
    assert len(re.findall(r"QGMMA\.64x32x32", code)) == 2


@pytest.mark.parametrize(("m", "dtype"), [(1, "bfloat16"), (1, "float16"), (9, "bfloat16"), (17, "float16")])
def test_sums_are_packed_with_their_neighbours_after_the_last_wait(compiled, m, dtype):
    """ptxas 13.0 packed the stored halves of two pairs together, and did so too early."""
    (code,), _ = compiled([one_row_past_a_fragment(m, dtype)[1]], "sm_90")
    pairs = re.findall(r"PACK_AB R\d+, R(\d+)\S*, R(\d+)", code)
    assert pairs and all(int(high) == int(low) + 1 for high, low in pairs)


@pytest.mark.parametrize(
    ("m", "dtype", "knobs"),
    # With two blocks of rows, the first one's sums may rightly be packed before the wait.
    [(1, "bfloat16", {}), (9, "float16", {}), (1, "bfloat16", {"pingpong": True, "k_steps": 4})],
)
@pytest.mark.parametrize("races", [True, False])
def test_an_earlier_binary_is_refused_only_if_it_races(tmp_path, m, dtype, knobs, races):
    bundle = earlier_bundle(tmp_path, *one_row_past_a_fragment(m, dtype, **knobs), races=races)
    assert bool(hazards(sass_of(tmp_path / "kernel.cubin"))) == races
    [verdict] = verdicts([bundle])
    assert "before they are complete" in verdict.objection if races else verdict.objection is None


@pytest.mark.parametrize("seed", range(12))
def test_no_instruction_touches_the_registers_of_a_running_multiply(compiled, seed):
    rng, kind, schedule = random.Random(seed), (*KINDS[:3], "weights")[seed % 4], None
    while not schedule:
        workload = random_workload(rng, kind, scale=4)
        schedule = random_schedule(rng, BY_NAME["wgmma"], workload, H100)
    kernels, _ = compiled([plan_of(workload, schedule, H100)], "sm_90")
    assert any("GMMA" in code for code in kernels)


def native_instruction(dtype, capability):
    if dtypes.is_fp8(dtype):
        # Cards with `wgmma` or its successor convert fp8 to half precision for `mma.sync`.
        return "QMMA" if capability in (89, 120) else "HMMA"
    if dtype == "int1":
        return r"BMMA\.168256\.XOR" if capability < 90 else "[BI]MMA"
    if dtypes.is_integer(dtype):
        kind = ("U" if dtype[0] == "u" else "S") + ("4" if "4" in dtype and capability < 90 else "8")
        return rf"IMMA\.\d+\.{kind}\.{kind}"
    return {"float16": r"HMMA\.16816\.F32 ", "bfloat16": r"HMMA\.\S+BF16", "tfloat32": r"HMMA\.\S+TF32"}[
        dtype
    ]


@pytest.mark.parametrize("arch", ARCHS)
def test_every_dtype_compiles_to_its_own_instruction(compiled, arch):
    capability = reference_device(arch).capability
    served = [dtype for dtype in get_args(dtypes.DType) if capability >= 89 or not dtypes.is_fp8(dtype)]
    cases = [
        case(matmul(64, 64, 1024, dtype), name, arch) for dtype in served for name in ("mma", "mma_direct")
    ]
    cases += [case(chain(64, 64, (64, 16), dtype, "relu"), "chain", arch) for dtype in ("float16", "int4")]
    kernels, log = compiled([plan for each in cases for plan in each.plans], arch)
    assert len(kernels) == len(cases)
    for code in kernels:
        each = cases[int(re.match(r"\w+_(\d+)", code)[1])]
        assert re.search(native_instruction(each.workload.dtype, capability), code), each
        if each.candidates[0].schedule["template"] == "mma":
            assert "LDGSTS" in code and "LDSM" in code
    assert_no_spills(log)


@pytest.mark.parametrize(
    ("dtype", "instruction"),
    [
        ("float16", r"HMMA\.1688\.F32 "),
        ("int8", r"IMMA\.8816\.S8\.S8"),
        ("uint8", r"IMMA\.8816\.U8\.U8"),
        ("int4", r"IMMA\.8832\.S4\.S4"),
        ("uint4", r"IMMA\.8832\.U4\.U4"),
        ("int1", r"BMMA\.88128"),
    ],
)
def test_turing_multiplies_while_the_next_step_is_on_its_way(compiled, dtype, instruction):
    workload, t4 = matmul(2048, 2048, 4096, dtype), reference_device("sm_75")
    (code,), log = compiled([plan_of(workload, first_legal("mma", workload, t4), t4)], "sm_75")
    loop = code[code.index("BAR.SYNC") :]
    load, multiply, store = (re.search(each, loop).start() for each in (r"LDG\.E\.128", instruction, "STS"))
    assert load < multiply < store and "LDSM" in loop
    assert_no_spills(log)


def test_every_other_path_compiles_for_turing(compiled):
    cases = [each for each in DIRECTED.values() if each.arch == "sm_75"]
    cases += [
        case(conv((1, 6, 7), (8, 8), 3, steps="bias relu", groups=8), "stencil", "sm_75"),
        *(case(quantised(9, 32, 256, "float16", form, None), "mma", "sm_75") for form in WEIGHT_FORMATS),
    ]
    _, log = compiled([plan for each in cases for plan in each.plans], "sm_75")
    assert_no_spills(log)


@pytest.mark.parametrize("name", ["support.cu", "vendor/pointwise.cu"])
def test_the_measuring_kernels_compile_for_turing(name):
    source = (Path(timer.__file__).parent / name).read_text()
    assert toolchain.compile_cubin(source, "sm_75")[0].startswith(b"\x7fELF")


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_90", "sm_120"])
def test_a_stencil_holds_its_patch_in_registers(compiled, arch):
    workload, device = conv((8, 40, 40), (96, 96), 3, padding=1, groups=96), reference_device(arch)
    (code,), log = compiled([plan_of(workload, first_legal("stencil", workload, device), device)], arch)
    assert "FFMA" in code and re.search(r"LDG\.E\.(64|128)", code)
    assert_no_spills(log)


@pytest.mark.parametrize(("kind", "template"), [(conv, "strips"), (wgrad, "strips_wgrad")])
def test_strips_hold_the_largest_filter_in_registers(compiled, kind, template):
    chosen = case(kind((32, 20, 20), (64, 64), 8, "bfloat16", padding=3, groups=64), template, warps=8)
    codes, log = compiled(chosen.plans, "sm_90")
    assert "".join(codes).count("HMMA") == 4 * 8
    assert_no_spills(log)


@pytest.mark.parametrize("seed", range(16))
def test_an_accepted_plan_compiles_within_its_registers(seed):
    rng, kind = random.Random(seed), KINDS[seed % 4]
    name = "chain" if kind == "chain" else ("wgmma", "mma", "wgmma", "mma_direct")[seed // 4]
    device, schedule = H100 if name == "wgmma" else reference_device(rng.choice(ARCHS)), None
    while not schedule:
        workload = random_workload(rng, kind, scale=1 if kind == "chain" else 4)
        schedule = random_schedule(rng, BY_NAME[name], workload, device)
    program = plan_of(workload, schedule, device).program()
    _, log = toolchain.compile_cubin(
        device_source([program], device.arch), device.arch, ["--ptxas-options=-v"]
    )
    # The launch bounds cap the registers, so a plan that needs more than it reckoned with spills.
    assert_no_spills(log)


@pytest.mark.parametrize(
    ("dtype", "tile_q", "a_layout"),
    [("float16", 120, "mk"), ("float16", 240, "mk"), ("float8_e4m3fn", 128, "km")],
)
def test_the_addresses_of_a_swapped_tiles_residual_do_not_spill(compiled, dtype, tile_q, a_layout):
    workload = matmul(1132, 102, 400, dtype, steps="relu scaled_residual", batch=3, a_layout=a_layout)
    schedule = case(workload, "wgmma", swap=True, tile_p=128, tile_q=tile_q).candidates[0].schedule
    schedule |= {"stages": 3, "consumers": 2, "cluster_q": 4, "store": "direct", "trigger": "start"}
    schedule |= {"promotion_bytes": 128}
    assert_no_spills(compiled([plan_of(workload, schedule, H100)], "sm_90")[1])


@pytest.mark.parametrize(
    ("kind", "arch"),
    [*product(LLM_KINDS, ["sm_89", "sm_90"]), ("weights", "sm_80"), ("moe", "sm_80"), ("moe", "sm_120")],
)
def test_the_layers_of_language_models_compile_within_their_registers(kind, arch):
    rng, device, schedule = random.Random(kind + arch), reference_device(arch), None
    template = BY_NAME["moe_" * (kind == "moe") + ("wgmma" if arch == "sm_90" else "mma")]
    while not schedule:
        workload = random_workload(rng, kind, scale=4)
        if arch != "sm_80" or not any(map(dtypes.is_fp8, (workload.dtype, workload.result_dtype))):
            schedule = random_schedule(rng, template, workload, device, moves=0)
    source = device_source([plan_of(workload, schedule, device).program()], arch)
    assert_no_spills(toolchain.compile_cubin(source, arch, ["--ptxas-options=-v"])[1])


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    chosen = DIRECTED["dynamic-three-templates"]
    return build(chosen.workload, chosen.plans, chosen.device, tmp_path_factory.mktemp("kernel"))


def needed(library):
    return set(re.findall(r"\(NEEDED\).*\[(\w+)", output_of("readelf", "--dynamic", library)))


def test_the_library_needs_only_tvm_ffi_and_libc(built):
    # Before glibc 2.34, libdl and libpthread were separate.
    assert needed(built.library) - {"libdl", "libpthread"} == {"libtvm_ffi", "libc"}
    assert (built.folder / "kernel.cubin").read_bytes() in built.library.read_bytes()


@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")
def test_the_standalone_source_compiles_with_nvcc(built, tmp_path):
    ffi, library = toolchain.ffi_folder(), tmp_path / "kernel.so"
    flags = "-std=c++17 -gencode arch=compute_90a,code=sm_90a -shared -Xcompiler -fPIC -ltvm_ffi"
    output_of(
        "nvcc", *flags.split(), f"-I{ffi}/include", f"-L{ffi}/lib", built.folder / "kernel.cu", "-o", library
    )
    assert "__tvm_ffi_run" in output_of("readelf", "--dyn-syms", "--wide", library)


@pytest.mark.parametrize(
    ("arch", "dtype", "m", "k", "fixed"),
    [
        ("sm_90", "float8_e4m3fn", 16, 14336, False),
        ("sm_90", "float8_e4m3fn", 4608, 3072, True),
        ("sm_90", "int8", 512, 32768, False),
        ("sm_75", "int8", 64, 4096, False),
        *((arch, "int8", 64, 4096, True) for arch in ARCHS[:2]),
        *((arch, "float8_e4m3fn", 64, 4096, False) for arch in ARCHS[2:]),
    ],
)
def test_w8a8_reads_each_row_once_in_whole_vectors(compiled, arch, dtype, m, k, fixed):
    workload = matmul(m, 4096, k, dtype, "float16", "scale", quantise_from="float16", fixed_scale=fixed)
    device, template = reference_device(arch), "wgmma" if arch == "sm_90" else "mma"
    kernels, log = compiled([plan_of(workload, first_legal(template, workload, device), device)], arch)
    quantiser, product = (
        next(code for code in kernels if code.startswith(f"warptune_{name}"))
        for name in ("quantise", "multiply")
    )
    assert len(re.findall(r"LDG\.\S*128", quantiser)) == 4 and quantiser.count("LDG") == 4 + fixed
    assert set(re.findall(r"(\d+) bytes stack", log)) == {"0"} and "serialized" not in log, log
    assert_no_spills(log)
    if arch == "sm_90":
        # The product is released before the quantiser waits, and prefetches before it waits in turn.
        assert quantiser.index("PREEXIT") < quantiser.index("ACQBULK") < quantiser.index("LDG")
        assert product.index("UTMAPF") < product.index("UTMALDG")


def test_attention_keeps_its_queries_and_its_weights_in_different_registers(compiled):
    """Where the two multiplies have one shape and take turns, ptxas 13.0 gives both the same ones."""
    workload, knobs = attention(1, 1, 64, 128, 64), {"tile_n": 64, "stages": 2, "queries": "registers"}
    in_turn = case(workload, "attention_wgmma", **knobs).candidates[0].schedule
    assert "at once" in BY_NAME["attention_wgmma"].plan(workload, in_turn, H100).reason
    [code], log = compiled(case(workload, "attention_wgmma", overlap="own", **knobs).plans, "sm_90")
    queries, weights = (set(re.findall(rf"(R\d+), gdesc\[\w+\]{mode},", code)) for mode in ("", r"\.tnspB"))
    assert queries and weights and queries.isdisjoint(weights)
    assert_no_spills(log)
