"""The races against other libraries. Ours run in the emulator, and theirs on the CPU."""

import functools
import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from benchmarks.peers import peer_calls, race, racing
from benchmarks.peers.operands import Operands
from benchmarks.search import collect
from tests.cuda.cases import DIRECTED
from torch.utils._python_dispatch import TorchDispatchMode

from warptune_schemas.experts import GroupedMatmul, Moe
from warptune_schemas.workload import Matmul
from warptune_tuner import search
from warptune_tuner.kernels.cuda.build import build
from warptune_tuner.measure.cuda import tensors
from warptune_tuner.measure.cuda.timer import Pace
from warptune_tuner.search import archive

GROUPED = GroupedMatmul(m=300, groups=9, n=16, k=32, dtype="bfloat16")


class RecordedGraph(TorchDispatchMode):
    """Replays PyTorch's operators. Each costs a launch, which is a millisecond in the emulator."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu, self.calls = gpu, []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        call = functools.partial(function, *args, **kwargs or {})
        out = call()
        self.calls += [(out, call)] * (not function.is_view)
        return out

    def capture_begin(self, capture_error_mode):
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)

    def replay(self):
        for out, call in self.calls:
            out.copy_(call())
            self.gpu.launch("watch", 1, 0, self.gpu.report.address)


@pytest.fixture
def track(emulated, monkeypatch):
    for name in ("ExternalStream", "set_stream"):
        monkeypatch.setattr(torch.cuda, name, id)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: RecordedGraph(emulated))
    for name in ("CAREFUL", "SCREENING"):
        monkeypatch.setattr(racing, name, Pace(most_sets=2, replay_us=1, rounds=1))
    return racing.Track()


def test_only_a_right_output_is_timed_and_the_fastest_reach_the_final(track, monkeypatch, tmp_path):
    chosen, asked, draw = DIRECTED["grouped-mma-one-short-tile"], [], tensors.draw_routing
    monkeypatch.setattr(tensors, "draw_routing", lambda *given: asked.append(given[2]) or draw(*given))
    a = torch.randn(8, 8)
    product, stale = a @ a, a @ a
    calls = {
        "slow": lambda a: a @ a + 0 + 0,
        "right": lambda a: a @ a,
        "second": lambda a: a @ a + 0,
        "wrong": lambda a: a @ a.T,
        "idle": lambda a: stale,
        "refusing": lambda a: a @ a[1:],
    }
    entrants = {name: racing.Entrant(call, [a], lambda: product) for name, call in calls.items()}
    built = build(chosen.workload, chosen.plans, chosen.device, tmp_path)
    result = track.race(chosen.workload, [built], entrants, "skewed", finalists=2)
    assert result.us == {"right": 1000, "second": 2000} and result.ours_us == result.ours_serial_us == 1000
    assert result.failed.keys() == {"wrong", "idle", "refusing"} and "off by inf" in result.failed["idle"]
    result = track.race(chosen.workload, [built], {"wrong": entrants["wrong"]}, "skewed")
    assert not result.us and result.failed["wrong"].endswith("of its norm, in 1000.0 us")
    assert set(asked) == {"skewed"}


def masked(a, b, out, counts, usual_rows):
    for group, count in enumerate(counts):
        out[group, :count] = a[group, :count] @ b[group].T


def contiguous(a, b, out, owners):
    for first in range(0, len(a), 128):
        out[first : first + 128] = a[first : first + 128] @ b[owners[first]].T


@pytest.mark.parametrize("routing", ["uniform", "skewed", "all-to-one"])
@pytest.mark.parametrize("name", ["grouped_mm", "deepgemm_masked", "deepgemm_contiguous"])
def test_each_layout_of_groups_keeps_every_row_with_its_weights(monkeypatch, name, routing):
    library = SimpleNamespace(
        set_pdl=id, m_grouped_bf16_gemm_nt_masked=masked, m_grouped_bf16_gemm_nt_contiguous=contiguous
    )
    monkeypatch.setitem(sys.modules, "deep_gemm", library)
    operands = Operands(GROUPED, routing, "cpu")
    entrant = peer_calls.peers_of(GROUPED)[name](operands)
    out = entrant.unpad(entrant.call(*entrant.tensors))
    torch.testing.assert_close(out.float(), operands.expected(), atol=0.02, rtol=0.01)


def test_the_reference_for_a_layer_agrees_with_the_vendors_layer():
    layer = Moe(m=7, experts=8, top_k=2, hidden=32, intermediate=16, dtype="bfloat16")
    operands = Operands(layer, "skewed", "cpu")
    entrant = peer_calls.peers_of(layer)["eager_moe"](operands)
    torch.testing.assert_close(
        entrant.call(*entrant.tensors).float(), operands.expected(), atol=0.03, rtol=0.02
    )


def test_the_tables_set_deepgemm_apart_and_name_slow_baselines(tmp_path, capsys):
    small, large = (Matmul(m=m, n=128, k=128, dtype="float8_e4m3fn", block_scale=128) for m in (16, 4096))

    def written(name, *rows):
        shared = {"group": "fp8", "routing": "uniform", "ours_us": 1, "ours_serial_us": 2, "schedule": {}}
        lines = [shared | {"workload": workload.model_dump(mode="json"), "us": us} for workload, us in rows]
        (tmp_path / name).write_text("".join(json.dumps(line) + "\n" for line in lines) + '{"cut')
        return str(tmp_path / name)

    raced = written(
        "raced", (small, {"scaled_mm": 4, "deepgemm": 2}), (large, {"scaled_mm": 1, "deepgemm": 8})
    )
    earlier = written("earlier", (small, {"scaled_mm": 3.2}), (large, {"scaled_mm": 0.95}))
    with pytest.raises(SystemExit) as ending:
        race.main([raced, raced, "--recorded", earlier])
    out = capsys.readouterr().out
    assert not ending.value.code and out.count(" took ") == 1 and "scaled_mm took 4.00 us, 25% over" in out
    assert "| The best peer | 2 of 2 | 1.41 | 1.00 | 2.00 | 2.00 | 0.71 | 0.50 |" in out
    assert "| The best but DeepGEMM | 2 of 2 | 2.00 | 1.00 | 4.00 |" in out
    assert "| DeepGEMM | 2 of 2 | 4.00 | 2.00 | 2.00 |" in out


def test_a_share_of_the_best_speed_comes_from_one_contest(tmp_path):
    command = [sys.executable, "-m", "benchmarks.search.tuning", tmp_path, "--parts", "quality"]
    subprocess.run([*command, "--count", "1", "--trials", "2", "--arch", "cpu"], check=True)
    shares, predicted, *_ = (row["value"] for row in race.read_rows(tmp_path / "figures.jsonl"))
    assert shares.keys() == {"predicted", "few", "0", "1", "2", "long"}
    assert 0 < min(shares.values()) <= max(shares.values()) == 1
    assert predicted == [shares["predicted"]] * 2


def test_rounds_of_predictions_are_timed_and_added_to_the_shipped_trials(tmp_path):
    trials, shipped = tmp_path / "trials.jsonl", tmp_path / "shipped.jsonl.xz"
    collect.main([str(trials), "--predicted", "--count", "2", "--trials", "2", "--arch", "cpu"])
    measured = archive.read(trials)
    [predicted] = search.predict(measured[0].workload, measured[0].device)
    assert measured[0].schedule == predicted.schedule and len({each.workload for each in measured}) == 2
    archive.write(shipped, measured[:1])
    collect.main([str(trials), "--prior", str(shipped), "--pack", str(shipped)])
    assert len(archive.read(shipped)) == 1 + len(measured)
