"""A kernel that has never run is checked when it is first loaded."""

import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from tests.client.unchecked import count_checks, near_miss, predicted_bundle, with_library
from tests.random_cases import CONV_KINDS, KINDS, LLM_KINDS, random_workload
from tests.tuner.plugging import installed

import warptune
from warptune_runtime.kernel import Kernel
from warptune_runtime.reference.miniature import miniature_of, repeated
from warptune_runtime.reference.results import FLOAT32, expected
from warptune_runtime.verification import check as checking
from warptune_runtime.verification import verdicts
from warptune_runtime.verification.memory import HostMemory
from warptune_schemas.bundle import Bundle, pack_bundle
from warptune_schemas.errors import WrongResultError
from warptune_schemas.trial import Candidate, Check
from warptune_schemas.workload import parse_workload
from warptune_tuner import search
from warptune_tuner.devices import device_for
from warptune_tuner.kernels.buckets import buckets
from warptune_tuner.measure.builder import Builder

CPU = device_for("cpu")
PLAIN = {"op": "matmul", "m": 40, "n": 48, "k": 32, "dtype": "float16"}
LAYER = {"op": "moe", "m": 30, "experts": 7, "top_k": 2, "hidden": 200, "intermediate": 200}
WORKLOADS = {
    "range": PLAIN | {"m": {"min": 1, "max": 70}, "n": 700, "epilogue": ["bias", "gelu", "residual"]},
    "batch": PLAIN | {"batch": 5, "a_layout": "km", "b_layout": "kn", "dtype": "int8"},
    "joined": PLAIN | {"n": 520, "parts": [400, 24, 96], "weight_dtype": "uint4", "epilogue": ["scale"]},
    "gated": PLAIN | {"n": 404, "weight_dtype": "nvfp4", "epilogue": ["bias", "swiglu", "residual"]},
    "blocks": PLAIN | {"n": 1700, "dtype": "float8_e4m3fn", "block_scale": 128, "epilogue": ["geglu"]},
    "conv": {
        "op": "conv2d", "batch": 4, "height": 41, "width": 30, "in_channels": 4, "out_channels": 50,
        "kernel": 3, "stride": [2, 1], "padding": [2, 1], "dtype": "bfloat16", "epilogue": ["residual"],
    },
    "any image, upsampled": {
        "op": "conv2d", "batch": 1, "height": {"min": 2, "max": 20}, "width": {"min": 2, "max": 30},
        "in_channels": 4, "out_channels": 8, "kernel": 3, "padding": 1, "upsample": [2, 3],
        "dtype": "float16", "epilogue": ["residual"],
    },
    "chain": {"op": "matmul_chain", "m": 70, "k": 32, "widths": [32, 16], "dtype": "float16"},
    "attention": {
        "op": "attention", "batch": 4, "heads": 8, "kv_heads": 4, "queries": 150, "keys": 160, "head_dim": 16,
        "causal": True, "mask": "bool", "dtype": "float16",
    },
    "grouped": PLAIN | {"op": "grouped_matmul", "groups": 5, "epilogue": ["bias", "row_scale"]},
    "experts": LAYER | {"dtype": "bfloat16", "weight_dtype": "mxfp4"},
    "8-bit experts": LAYER | {"dtype": "float8_e4m3fn", "quantise_from": "bfloat16", "out_dtype": "bfloat16"},
}  # fmt: skip


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    """The predicted bundle. `faults` puts the misbehaving plug-in's kernels in the buckets that it names."""
    plug_in = tmp_path_factory.mktemp("site"), Path(__file__).parent / "fixtures"
    with (
        installed(*plug_in, {"faulty": "faulty_template:TEMPLATE"}),
        Builder(tmp_path_factory.mktemp("cache")) as builder,
    ):

        def built(fields, faults=None):
            workload = parse_workload(fields)
            candidates = search.predict(workload, CPU)
            for at, fault in (faults or {}).items():
                schedule = {"template": "faulty", "fault": fault}
                candidates[at] = Candidate(workload=buckets(workload, CPU)[at], schedule=schedule)
            library = builder.submit(workload, candidates, CPU, threading.Event()).result()
            return predicted_bundle(workload, candidates, CPU, library)

        yield built


@pytest.fixture
def checks(monkeypatch, tmp_path):
    monkeypatch.setenv("WARPTUNE_HOME", str(tmp_path / "home"))
    return count_checks(monkeypatch)


def load(bundle):
    return warptune.load(pack_bundle(bundle.manifest, bundle.files))


def wrong(build, fields=PLAIN):
    return with_library(build(fields), build(near_miss(parse_workload(fields))))


@pytest.mark.parametrize("kind", [*KINDS, *CONV_KINDS, *LLM_KINDS[1:]])
def test_a_miniature_has_the_reference_results_of_the_whole_call(kind):
    rng = random.Random(kind)
    for _ in range(6):
        workload = random_workload(rng, kind, 2).dequantised()
        workload = workload.at(workload.max_size) if workload.has_formulas else workload
        size = rng.randint(1, workload.max_size) if workload.span else workload.max_size
        miniature = miniature_of(workload, True, FLOAT32)
        call = miniature.call_at(size)
        inputs = [
            repeated(own, each.shape_at(size)) for own, each in zip(call.inputs, workload.inputs, strict=True)
        ]
        values, _ = expected(workload.at(size), inputs)
        places = np.ix_(*call.sources)
        assert (np.abs(values - miniature.values[places]) <= miniature.bounds[places] * 2).all(), workload


@pytest.mark.parametrize("name", WORKLOADS)
def test_every_op_and_format_passes_when_right_and_fails_when_wrong(build, monkeypatch, name):
    # With these, small tensors take the paths of large ones.
    monkeypatch.setattr(checking, "_SAMPLED_PER_BUNDLE", 0)
    monkeypatch.setattr(checking, "_LEAST_SAMPLED", 256)
    monkeypatch.setattr(checking, "_LONG_ROW_BYTES", 1024)
    checking.check(build(WORKLOADS[name]), HostMemory())
    with pytest.raises(WrongResultError, match="elements are wrong"):
        checking.check(wrong(build, WORKLOADS[name]), HostMemory())


@pytest.mark.parametrize(("rows", "columns"), [(8192, 4096), (4095, 128256), (300, 200), (10**6, 3)])
def test_a_sample_stays_inside_the_output_and_reaches_all_over_it(rows, columns):
    places = np.concatenate(
        [
            (first + pitch * np.arange(count)[:, None] + np.arange(width)).ravel()
            for first, width, count, pitch in checking._windows(rows * columns, columns, 2**14)
        ]
    )
    assert (places.min(), places.max()) == (0, rows * columns - 1) and len(places) < 2**16
    regions = set(zip(places // columns * 8 // rows, places % columns * 8 // columns, strict=True))
    assert len(regions) == 8 * min(8, columns)


def test_a_right_kernel_is_checked_once_and_the_next_process_remembers(build, checks, monkeypatch):
    ones = np.ones((40, 32), np.float16), np.ones((48, 32), np.float16)
    with ThreadPoolExecutor(3) as threads:
        for kernel in threads.map(load, [build(PLAIN)] * 3):
            assert (kernel(*ones) == 32).all()
    monkeypatch.setattr(verdicts, "_known", {})
    load(build(PLAIN))
    assert checks == [1]


def test_a_wrong_kernel_gives_no_result_however_it_is_called(build, checks, tmp_path):
    bundle, out = wrong(build), np.zeros((40, 48), np.float16)
    with pytest.raises(warptune.CheckError, match=r"kernel .* failed its check .* out\[0, "):
        load(bundle)
    with pytest.raises(warptune.CheckError):
        Kernel(bundle)(np.ones((40, 32), np.float16), np.ones((48, 32), np.float16), out=out)
    assert not out.any() and checks == [1]
    program = (
        f"import warptune_runtime; warptune_runtime.load({str(Kernel(bundle).save(tmp_path / 'k.zip'))!r})"
    )
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert "CheckError" in ran.stderr


def test_each_kernel_of_a_range_is_checked(build):
    ranged = PLAIN | {"m": {"min": 1, "max": 70}}
    for at, size in enumerate((1, 5, 33)):
        with pytest.raises(WrongResultError, match=f"at m = {size}, "):
            checking.check(build(ranged, {at: "only_at_largest_m"}), HostMemory())


def test_a_kernel_that_crashes_or_hangs_is_refused_and_spoils_no_other(build, checks, monkeypatch):
    monkeypatch.setattr(verdicts, "_deadline", lambda bundle: 1 if "hang" in str(bundle.manifest) else 60)
    faults = "none", "crash", "overrun", "hang", "slow"
    found = verdicts.verdicts([build(PLAIN, {0: fault}) for fault in faults])
    assert [each.outcome for each in found] == ["right", "crashed", "wrong", "crashed", "right"]
    assert "wrote after out" in found[2].cause and "did not finish" in found[3].cause


def test_processes_share_the_kernels_and_one_that_fails_among_them_is_tried_alone(build, checks, monkeypatch):
    monkeypatch.setattr(verdicts, "_process_count", lambda _: 2)
    found = verdicts.verdicts([build(PLAIN, {0: fault}) for fault in ("none", "slow", "overrun")])
    assert [each.outcome for each in found] == ["right", "right", "wrong"]
    assert sorted(checks[:2]) == [1, 2] and checks[2:] == [1]


def test_kernels_with_many_references_go_to_different_processes(build, checks, monkeypatch):
    shares, run = [], verdicts._run_child
    monkeypatch.setattr(verdicts, "_process_count", lambda _: 2)
    monkeypatch.setattr(verdicts, "_run_child", lambda share, gpu: shares.append(share) or run(share, gpu))
    any_image = WORKLOADS["any image, upsampled"]
    bundles = [build(each) for each in (any_image, PLAIN, any_image | {"out_channels": 4}, PLAIN | {"m": 8})]
    assert [each.outcome for each in verdicts.verdicts(bundles)] == ["right"] * 4
    ops = [[each.manifest.record.workload.op for each in share] for share in shares]
    assert ops == [["conv2d", "matmul"]] * 2


def test_a_measured_kernel_is_not_checked_again(build, checks):
    bundle = build(PLAIN)
    record = bundle.manifest.record.model_copy(update={"check": Check(passed=(), error_to_bound=0)})
    load(Bundle(bundle.manifest.model_copy(update={"record": record}), bundle.files))
    assert not checks


def test_a_damaged_verdict_or_an_unwritable_home_costs_only_another_check(
    build, checks, monkeypatch, tmp_path
):
    load(bundle := build(PLAIN))
    [path] = (tmp_path / "home/cache/checks").iterdir()
    path.write_text('{"outcome": "ri')
    for home in (tmp_path / "home", path):
        monkeypatch.setenv("WARPTUNE_HOME", str(home))
        monkeypatch.setattr(verdicts, "_known", {})
        load(bundle), load(bundle)
    assert checks == [1, 1, 1]


def test_a_fault_of_the_host_is_an_error_and_no_verdict(build, checks, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", "/nonexistent/python")
        with pytest.raises(warptune.CheckError, match="could not be checked here"):
            load(build(PLAIN))
    load(build(PLAIN))


def test_the_check_imports_from_where_its_caller_does(build, checks, monkeypatch, tmp_path):
    """Programs put `Path` objects on `sys.path`, and `python -c` imports from the working directory."""
    monkeypatch.setattr(sys, "path", ["", *sys.path, tmp_path])
    bundle, started = build(PLAIN), tmp_path / "started"
    (tmp_path / "sitecustomize.py").write_text(f"open({str(started)!r}, 'w').close()")
    monkeypatch.chdir(tmp_path)
    load(bundle)
    assert started.exists()
