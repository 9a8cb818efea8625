import json
import math
import os
import sqlite3
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import warptune
from warptune import progress
from warptune.cli import bench, show
from warptune.standalone import find_nvcc
from warptune_runtime import cards, library
from warptune_schemas.bundle import read_bundle
from warptune_schemas.errors import CompileError
from warptune_schemas.trial import Vendor
from warptune_tuner.devices import device_for

FLAGS = "matmul --m 12 --n 13 --k 14 --dtype int8 --arch cpu"
SMALL = {"op": "matmul", "m": 12, "n": 13, "k": 14, "dtype": "int8"}
HUGE = SMALL | {"m": 10**9, "n": 10**9}


def test_tune_alone_writes_a_bundle_and_then_answers_from_its_database(command):
    first = command(f"tune {FLAGS} --trials 2 --out bundles --json")
    assert first.status == 0 and "Tuning on" in first.err
    [record] = json.loads(first.out)
    assert (record["workload"], record["origin"]) == (SMALL, "measured")
    assert warptune.load(record["path"])(np.ones((12, 14), np.int8), np.ones((13, 14), np.int8)).min() == 14
    again = command(f"tune {FLAGS} --trials 2").out
    assert all(text in again for text in (record["id"], record["device"], "TOP/s", "stored already"))
    assert json.loads(command(f"best {FLAGS} --json").out)[0]["id"] == record["id"]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("matmul --m 1..64 --n 2 --k 3 --dtype fp16 --b-layout kn", "matmul [1..64]x2x3 float16 mk,kn"),
        (
            "conv2d --batch 1 --height 8 --width 9 --in-channels 4 --out-channels 6 --kernel 3x1 --groups 2 "
            "--dtype int8 --out-dtype half --epilogue scale,bias --epilogue relu",
            "conv2d 1x8x9 4->6 int8->float16 kernel=(3,1) groups=2 scale+bias+relu",
        ),
        ("matmul --m 1 --n 2 --k 3 --dtype bf16 --epilogue geglu --batch-invariant", "batch_invariant geglu"),
        ("chain --m 8 --k 4 --widths 16,128 --dtype bf16 --activation relu", "8x4->16->128 bfloat16 relu"),
    ],
)
def test_every_op_can_be_given_by_flags(command, line, expected):
    assert expected in command(f"workloads {line}").out


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("tune matmul --m 0 --n 1 --k 1 --dtype int8", "m: must be greater than or equal to 1, not 0"),
        ("tune matmul --m -3 --n 1 --k 1 --dtype int8", "not -3"),
        ("tune matmul --m 1 --n 1 --dtype float32", "tfloat32"),
        (f"tune {FLAGS} --height 3", "height: unknown field"),
        (f"tune {FLAGS} --trials -1", "trials: must be greater than or equal to 0"),
        (f"tune {FLAGS} --arch volta", "arch must be cpu or like sm_90"),
        (f"tune {FLAGS} --m 1000000000 --n 1000000000", "memory"),
        ("tune matmull --m 1", "--m goes with an op"),
        ("tune missing.json", "missing.json: No such file"),
        ("tune .", "is a folder with no config.json"),
        ("tune model.onnx --dim batch", "--dim takes a name and a size"),
        (f"bench {FLAGS} --trials 0", "a predicted kernel has no time"),
        ("kernels --dtype int7", "dtype: must be"),
        ("import missing.jsonl", "missing.jsonl: No such file"),
        ("standalone missing.zip", "missing.zip: No such file"),
        ("worker --server localhost:1", "joining needs a token"),
    ],
)
def test_bad_input_exits_with_2_names_the_cause_and_stores_nothing(command, line, cause):
    ran = command(line)
    assert (ran.status, ran.out) == (2, "") and cause in ran.err
    assert command("jobs --json").out == "[]\n"


def test_a_tuned_file_gets_a_models_page(command, remote, client, tmp_path):
    layers = [{"workload": SMALL | {"m": m}, "count": m} for m in (5, 4)]
    (tmp_path / "net.json").write_text(json.dumps(layers))
    ran = command("tune net.json --trials 1 --arch cpu")
    model = client.model(ran.err.partition("/ui/models/")[2].split()[0])
    assert (model.name, sorted(layer.count for layer in model.layers)) == ("net.json", [4, 5])
    assert sum(layer.share for layer in model.layers) == pytest.approx(1)
    assert client.models().items[0].id == model.id


def test_a_failing_workload_stops_no_other(command, remote, tmp_path):
    (tmp_path / "file.json").write_text(json.dumps([SMALL | {"k": 15}, HUGE, SMALL]))
    ran = command("tune file.json --trials 1 --arch cpu --json")
    assert ran.status == 2 and "1 of 3 workloads failed" in ran.err
    assert [record["workload"]["k"] for record in json.loads(ran.out)] == [15, 14]


@pytest.mark.parametrize("line", ["tune --trials 0", "best --predict"])
def test_a_bundle_that_does_not_build_stops_no_other(command, remote, service, tmp_path, monkeypatch, line):
    def bundle(kernel_id):
        if service.kernel(kernel_id).workload.k == 31:
            raise CompileError("it took too long")
        return b"zip"

    monkeypatch.setattr(service, "bundle", bundle)
    (tmp_path / "file.json").write_text(json.dumps([SMALL | {"k": k} for k in range(31, 36)]))
    ran = command(f"{line} file.json --arch cpu --out bundles")
    assert "matmul 12x13x31 int8: no bundle was written: it took too long" in ran.err
    assert (ran.status, len(list(tmp_path.glob("bundles/*.zip")))) == (1, 4)


@pytest.mark.parametrize("line", [f"tune {FLAGS} --n 97 --trials 0", f"best {FLAGS} --n 96 --predict"])
def test_a_slow_prediction_says_why(command, remote, service, monkeypatch, line):
    said, say, predict = threading.Event(), progress.Progress._say_once, service.searcher.predict
    monkeypatch.setattr(progress, "_PATIENCE_SECONDS", 0)
    monkeypatch.setattr(progress.Progress, "_say_once", lambda *args: (say(*args), said.set()))
    monkeypatch.setattr(service.searcher, "predict", lambda *args: said.wait(30) and predict(*args))
    assert "fits the cost model" in command(line).err


def test_ctrl_c_during_start_up_prints_no_traceback():
    for module in ("typer", "sqlalchemy"):
        script = f"""
import os, runpy, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(lambda event, args: event == "import" and args[0] == {module!r} and os.kill(os.getpid(), 2))
runpy.run_module("warptune", run_name="__main__")"""
        result = subprocess.run([sys.executable, "-c", script, "jobs"], capture_output=True)
        assert result.returncode in (-2, 130) and b"Traceback" not in result.stderr


def test_an_old_sqlite_is_named_at_start_up_and_by_doctor(command, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    for ran in (command("jobs"), command("doctor")):
        assert ran.status == 1 and "needs 3.35 or later" in ran.out + ran.err


def test_no_trials_gives_a_prediction_that_claims_nothing(command, remote):
    ran = command(f"tune {FLAGS} --n 99 --trials 0")
    assert "neither run nor checked" in ran.out and "checks" not in ran.out
    assert command(f"best {FLAGS} --n 98").status == 1
    assert json.loads(command(f"best {FLAGS} --n 98 --predict --json").out)[0]["origin"] == "predicted"


def test_bench_retimes_what_is_stored_and_writes_each_result(command, remote, kernel_for, tmp_path):
    stored = kernel_for(m=21, n=13, k=14, dtype="int8").record
    groups = {"old": [SMALL | {"m": 21}], "new": [SMALL | {"m": 22}, HUGE], "unwanted": [SMALL]}
    (tmp_path / "suite.json").write_text(json.dumps(groups))
    ran = command("bench suite.json --groups old,new --trials 1 --arch cpu --output results.jsonl")
    rows = {row["workload"]["m"]: row for row in map(json.loads, (tmp_path / "results.jsonl").open())}
    assert rows.keys() == {21, 22, 10**9} and "memory" in rows[10**9]["error"]
    assert rows[21]["group"] == "old" and rows[21]["id"] != stored.id
    assert ran.status == 2 and f"{rows[22]['latency_us']:.2f}" in ran.out
    kept = command("bench suite.json --groups old --trials 1 --arch cpu --no-retime --json")
    assert [row["id"] for row in json.loads(kept.out)] == [rows[21]["id"]]


def test_a_group_has_the_geometric_mean_of_its_workloads():
    rows = [
        {"group": "a", "speedup": 2.0, "speedup_serial": 1.0},
        {"group": "a", "speedup": 8.0, "speedup_serial": 4.0},
        {"group": "a", "error": "failed"},
        {"group": "b", "speedup": 0.5, "speedup_serial": 0.5},
    ]
    a, _, everything = bench.group_means(rows)
    assert (a["workloads"], a["compared"], a["worst"]) == (3, 2, 2)
    assert math.isclose(a["speedup"], 4) and math.isclose(a["speedup_serial"], 2)
    assert math.isclose(everything["speedup"], 2)


@pytest.mark.parametrize(("speedup", "says"), [(0.999, "the vendor wins"), (1.25, "cuBLASLt takes 5.00 us")])
def test_the_summary_says_who_wins(kernel_for, speedup, says):
    record = kernel_for(m=5, n=6, k=7, dtype="int8").record
    vendor = Vendor(library="cuBLASLt", latency_us=5, speedup=speedup)
    assert show.verdict(record.model_copy(update={"vendor": vendor})).startswith(says)


def test_records_move_between_databases_where_they_can_be_listed_and_pinned(command, url, kernel_for):
    kernel_id = kernel_for(m=5, n=6, k=7, dtype="int8").record.id
    assert command(f"export all.jsonl --server {url}").status == 0
    assert json.loads(command("import all.jsonl --json").out)["kernels"] >= 1
    assert command("import all.jsonl").out.startswith("Imported 0 kernels and 0 trials")
    assert kernel_id in command("kernels 5x6x7 --dtype i8").out
    assert "served, pinned" in command(f"pin {kernel_id}").out
    assert json.loads(command(f"unpin {kernel_id} --json").out)["pinned"] is False
    assert json.loads(command(f"history {kernel_id} --json").out)["best"] == kernel_id
    assert command(f"rollback {kernel_id}").status == 1


def test_a_token_is_printed_alone_and_can_be_revoked(command):
    [secret] = command("token create --scope tune --name ci").out.splitlines()
    assert command(f"token revoke {secret}").status == 0
    [token] = json.loads(command("token list --json").out)
    assert (token["scope"], token["name"], bool(token["revoked_at"])) == ("tune", "ci", True)
    assert secret not in command("token list").out


def test_doctor_says_how_to_get_a_missing_compiler(command, monkeypatch):
    assert command("doctor").status == 0
    monkeypatch.setenv("PATH", "")
    ran = command("doctor --json")
    [compiler] = [finding for finding in json.loads(ran.out) if finding["name"] == "compiler"]
    assert (ran.status, compiler["status"]) == (1, "fault") and "install" in compiler["detail"]


def test_the_example_callers_run_a_standalone_kernel(remote):
    script = Path(__file__).parents[2] / "examples" / "run_callers.sh"
    environment = os.environ | {"PYTHON": sys.executable}
    result = subprocess.run([script, "--trials", "0", "--arch", "cpu"], capture_output=True, env=environment)
    assert b"from C++: exact" in result.stdout and not result.returncode, result.stderr.decode()


def test_a_predicted_gpu_bundle_is_built_with_no_gpu_and_refused_by_another_arch(command, monkeypatch):
    line = "tune matmul --m 260 --n 512 --k 512 --dtype int8 --arch sm_90a --trials 0 --out b --json"
    [record] = json.loads(command(line).out)
    assert (record["arch"], record["origin"]) == ("sm_90", "predicted")
    assert record["latency_us"] is None and record["check"] is None
    files = read_bundle(record["path"]).files
    assert b"mma" in files["kernel.cu"] and files["kernel.cubin"] in files["kernel.so"]
    for gpus, here in (((), "cpu"), ((device_for("sm_80"),), "sm_80")):
        monkeypatch.setattr(cards, "local_gpus", lambda gpus=gpus: gpus)
        with pytest.raises(warptune.BundleError, match=f"is for sm_90, and this host has .*{here}"):
            warptune.load(record["path"])


def test_a_gpu_kernel_is_exported_as_one_source_file_and_with_nvcc_a_library(command, remote, tmp_path):
    assert (
        command("tune matmul --m 1..4 --n 64 --k 64 --dtype int8 --arch sm_90 --trials 0 --out b").status == 0
    )
    ran = command("standalone b --out build --name tiny")
    assert ran.status == 0, ran.err
    assert (tmp_path / "build/tiny.cu").read_bytes() == read_bundle(tmp_path / "b").files["kernel.cu"]
    if not find_nvcc():
        assert "nvcc was not found" in ran.err
        return
    run = library.ffi().load_module(str(tmp_path / "build/tiny.so"))["run"]
    with pytest.raises(ValueError, match="a: must be on a CUDA device"):
        run(np.ones((3, 64), np.int8), None, None, None)
