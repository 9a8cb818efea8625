import contextlib
import gc
import hashlib
import json
import multiprocessing
import stat
import zipfile
from dataclasses import replace

import peft
import pytest
import torch
from tests.torch.frontends.test_transformers import gpt2, ids, llama
from tests.torch.helpers import (
    OPTIONS,
    Mlp,
    assert_served,
    behind_a_branch,
    bottleneck,
    coverage,
    optimize,
    profiled,
    tokens,
    twin_of,
)
from torch import nn

import warptune
from warptune.torch import MissError, MissWarning, PackError, save_pack
from warptune_runtime.kernel import Kernel
from warptune_runtime.torch import load_pack
from warptune_runtime.torch.dispatch import source
from warptune_runtime.torch.dispatch.coverage import Coverage
from warptune_runtime.torch.dispatch.report import difference
from warptune_runtime.torch.dispatch.route import Route
from warptune_runtime.torch.ops.linear import LinearKey
from warptune_runtime.torch.pack.file import Pack, read_pack, write_pack
from warptune_runtime.torch.pack.save import add_to_pack
from warptune_schemas.bundle import Bundle
from warptune_tuner.kernels.cuda.arch import reference_device

pytestmark = pytest.mark.filterwarnings("error::warptune.torch.MissWarning")

MODELS = {
    "llama": lambda: (llama(), ids(2, 5)),
    "gpt2": lambda: (gpt2(), ids(2, 5)),
    "bottleneck": bottleneck,
    "untraceable": lambda: (Mlp(behind_a_branch), tokens()),
    "encoder": lambda: (nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).half().eval(), tokens()),
}


@pytest.fixture
def pack(tmp_path):
    return save_pack(optimize(Mlp(), tokens()), tmp_path / "mlp.pack")


def rewrite(path, change, *, checksum=True):
    """`change` takes the index and the other members."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    index = json.loads(members["pack.json"])
    change(index, members)
    members["pack.json"] = json.dumps(index).encode()
    if checksum:
        members["pack.sha256"] = hashlib.sha256(members["pack.json"]).hexdigest()
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def contents(path):
    return [(each.kernel.manifest, each.spans, each.limit) for each in read_pack(path).choices]


def workloads(path):
    return sorted(str(each.kernel.workload) for each in read_pack(path).choices)


def relabelled(choice, **changes):
    """The choice with these fields of its kernel's record changed."""
    manifest = choice.kernel.manifest
    manifest = manifest.model_copy(update={"record": manifest.record.model_copy(update=changes)})
    return replace(choice, kernel=Kernel(Bundle(manifest, choice.kernel.bundle.files)))


def as_for(choice, device):
    return relabelled(choice, hardware=device, arch=device.arch)


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_a_pack_serves_a_fresh_model_with_other_weights(make, tmp_path, monkeypatch):
    path = save_pack(optimize(*make()), tmp_path / "model.pack")
    monkeypatch.delenv("WARPTUNE_SERVER")
    model, x = make()
    fast = twin_of(model).train()
    assert load_pack(fast, path, strict=True) is fast and not fast.training
    assert_served(fast, model, x[:1])
    assert coverage(fast)["served"] and len(fast.warptune_report.swapped) == len(
        fast.warptune_report.decisions
    )
    assert save_pack(fast, tmp_path / "again.pack").read_bytes() == path.read_bytes()


def with_adapter(model):
    return peft.get_peft_model(
        model, peft.LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False)
    )


def with_hooks(model):
    for part in model.modules():
        if isinstance(part, nn.Linear):
            part.register_forward_hook(lambda layer, inputs, out: out * 0.9)
    return model


def with_added_tokens(model):
    model.resize_token_embeddings(27, mean_resizing=False)
    return model


@pytest.mark.parametrize(
    ("change", "misses"), [(with_adapter, 28), (with_hooks, 0), (nn.Sequential, 0), (with_added_tokens, 1)]
)
def test_a_pack_serves_every_layer_that_has_its_workloads(change, misses, tmp_path):
    path, x = save_pack(optimize(llama(), ids(1, 5)), tmp_path / "model.pack"), ids(2, 3)
    model = change(llama()).half().eval()
    fast = load_pack(twin_of(model), path)
    with pytest.warns(MissWarning) if misses else contextlib.nullcontext():
        out, left = profiled(fast, x)
    assert left == misses == sum(coverage(fast)["missed"].values())
    assert (
        coverage(fast)["served"] == 15 - (change is with_added_tokens)
        and difference(out.logits, model(x).logits) < 1e-2
    )


def test_sizes_that_pytorch_kept_stay_with_it(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "warptune.torch.tuner.speedup_at", lambda kernel, request, size: 2 if size < 5 else 0.5
    )
    path = save_pack(optimize(Mlp(), tokens(), min_speedup=1), tmp_path / "mlp.pack")
    fast = load_pack(twin_of(model := Mlp()), path, strict=True)
    assert_served(fast, model, tokens(4))
    for rows, reason in ((5, "not faster"), (33, "max_rows")):
        with pytest.raises(MissError, match=reason):
            fast(tokens(rows))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.Linear(8, 16).half(), r"another model or dtype: weight is float16 \[16, 8\], .*x8x8 float16"),
        (Mlp().bfloat16(), r"up.weight is bfloat16 \[8, 8\], .*x8x8 float16"),
        (Mlp().to("meta"), "no kernels for meta, only for cpu"),
    ],
)
def test_a_model_that_the_pack_cannot_serve_at_all_is_refused_and_left_as_it_was(pack, model, message):
    with pytest.raises(PackError, match=f"mlp.pack.*{message}"):
        load_pack(model.train(), pack)
    assert model.training and "forward" not in vars(model)


def test_a_pack_gathers_devices_dtypes_and_models(pack):
    gpu = [as_for(each, reference_device("sm_90")) for each in read_pack(pack).choices]
    write_pack(Pack(gpu), pack)
    with pytest.raises(PackError, match=r"no kernels for cpu, .* only for sm_90, NVIDIA H100"):
        load_pack(Mlp(), pack)
    models = [Mlp(), Mlp().bfloat16(), nn.Linear(8, 3).half(), Mlp()]
    for model in models:
        save_pack(optimize(model, tokens().to(next(model.parameters()).dtype)), pack)
    assert [each.kernel.record.arch for each in read_pack(pack).choices] == ["sm_90"] * 3 + ["cpu"] * 7
    for model in models:
        assert_served(
            load_pack(twin_of(model), pack, strict=True), model, tokens().to(next(model.parameters()).dtype)
        )


def test_saving_a_plain_model_keeps_a_batch_invariant_one_and_that_is_preferred(tmp_path):
    model, x, path = nn.Linear(200, 8).half(), torch.randn(70, 200).half(), tmp_path / "model.pack"
    for is_invariant in (True, False):
        save_pack(optimize(model, x[:4], batch_invariant=is_invariant), path)
    assert ["batch_invariant" in each for each in workloads(path)] == [True, False]
    fast = load_pack(twin_of(model), path, strict=True)
    assert torch.equal(fast(x), torch.cat([fast(row[None]) for row in x]))
    assert (
        not load_pack(twin_of(model), path, batch_invariant=False)
        .warptune_report.swapped[0]
        .workload.batch_invariant
    )


@pytest.mark.parametrize(
    ("old", "new", "count"),
    [
        ({}, {"spans": ((1, 4),)}, 2),
        ({"spans": ((1, 4),)}, {}, 1),
        ({"limit": 64}, {}, 2),
        ({"origin": "measured"}, {}, 2),
        ({}, {"origin": "measured", "limit": 64}, 1),
        ({}, {"origin": "measured", "spans": ()}, 1),
    ],
)
def test_a_kernel_is_replaced_only_by_one_that_takes_over_all_of_its_sizes(pack, old, new, count):
    [choice, *_] = read_pack(pack).choices
    pack.unlink()
    for changes in (dict(old), dict(new)):
        add_to_pack(pack, [replace(relabelled(choice, origin=changes.pop("origin", "predicted")), **changes)])
    assert len(read_pack(pack).choices) == count


def test_a_prediction_does_not_run_where_a_measured_kernel_lost_to_pytorch(pack):
    [choice, *_] = read_pack(pack).choices
    predicted = replace(relabelled(choice, origin="predicted"), spans=((1, 64),), limit=64)
    measured = replace(relabelled(choice, origin="measured"), spans=((1, 2),), limit=8)
    route = Route(LinearKey(choice.kernel.workload), torch.device("cpu"), [measured, predicted], Coverage())
    assert [route.choice_at(size) for size in (2, 3, 9)] == [measured, measured, predicted]


def add_all(source_path, path, start, barrier):
    [choice, *_] = read_pack(source_path).choices
    barrier.wait()
    for cores in range(start, 20, 2):
        add_to_pack(path, [as_for(choice, reference_device("sm_90").model_copy(update={"cores": cores}))])


def test_two_processes_that_save_to_one_pack_lose_nothing_and_keep_its_mode(pack, tmp_path):
    (path := tmp_path / "shared.pack").touch(0o640)
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(2)
    savers = [context.Process(target=add_all, args=(pack, path, start, barrier)) for start in (0, 1)]
    for step in ("start", "join"):
        for saver in savers:
            getattr(saver, step)()
    assert sorted(each.kernel.record.hardware.cores for each in read_pack(path).choices) == list(range(20))
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


def test_another_gpu_of_the_arch_is_used_only_for_want_of_its_own_and_with_a_warning(pack, monkeypatch):
    h100, [choice, *_] = reference_device("sm_90"), read_pack(pack).choices
    h200 = h100.model_copy(update={"name": "NVIDIA H200"})
    monkeypatch.setattr(source, "local_gpus", lambda: [h200])
    monkeypatch.setattr(source, "objections", lambda kernels, _: [None] * len(kernels))

    def find(*devices):
        held = source.KernelSource([choice, *(as_for(choice, device) for device in devices)])
        found = held.find(source.family_of(choice.kernel.workload), torch.device("cuda", 0))
        return [each.kernel.record.hardware for each in found]

    assert find(h200, h100) == [h200] and find(reference_device("sm_80")) == []
    with pytest.warns(UserWarning, match="no kernels for NVIDIA H200.*using those for NVIDIA H100"):
        assert find(h100) == [h100]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_models_pack_runs_the_same_kernels_without_the_tuner(dynamic, tmp_path, monkeypatch):
    model, x = llama(), ids(2, 5)
    tuned = torch.compile(model, backend="warptune", options=OPTIONS, dynamic=dynamic)
    with pytest.raises(PackError, match="has run"):
        save_pack(tuned, tmp_path / "model.pack")
    expected = tuned(x, use_cache=False).logits
    torch.compile(nn.Linear(8, 5).half(), backend="warptune", options=OPTIONS)(tokens())
    path = save_pack(tuned, tmp_path / "model.pack")
    saved = " ".join(workloads(path))
    assert "parts=8+8+8" in saved and "parts=8+8 swiglu" in saved and "x5x8" not in saved
    monkeypatch.setenv("WARPTUNE_SERVER", "http://127.0.0.1:1")
    monkeypatch.setenv("WARPTUNE_PACK", str(path))
    torch.compiler.reset()
    served = torch.compile(model, backend="warptune", options={"strict": True}, dynamic=dynamic)
    assert torch.equal(served(x, use_cache=False).logits, expected)
    if dynamic:
        assert_served(served, model, ids(3, 7), use_cache=False)
    else:
        with pytest.raises(MissError, match="tuned for other sizes"):
            served(ids(3, 7), use_cache=False)


def test_a_model_at_the_address_of_a_freed_one_does_not_save_its_kernels(tmp_path):
    freed = nn.Linear(8, 5, bias=False).half()
    torch.compile(freed, backend="warptune", options=OPTIONS)(tokens())
    torch.compiler.reset()
    gc.collect()
    address, data = id(freed.weight), torch.empty(1)
    del freed.weight
    gc.collect()
    weights = [nn.Parameter(data) for _ in range(10**5)]
    model = nn.ParameterList(each for each in weights if id(each) == address)
    if not model:
        pytest.skip("Python did not reuse the address")
    with pytest.raises(PackError, match="has run"):
        save_pack(model, tmp_path / "model.pack")


def test_the_backend_fuses_only_as_far_as_the_pack_has_kernels(tmp_path):
    path, x = save_pack(optimize(llama(), ids(1, 5)), tmp_path / "model.pack"), ids(2, 3)
    model = llama()
    for served in (
        torch.compile(model, backend="warptune", options={"pack": path, "strict": True}),
        torch.compile(
            load_pack(twin_of(model), path, strict=True), backend="warptune", options={"pack": path}
        ),
    ):
        served(x, use_cache=False)
        assert_served(served, model, x, use_cache=False)
    assert coverage(served) == {"served": 45, "missed": {}}


@pytest.mark.parametrize("door", ["load_pack", "backend"])
def test_what_was_missed_is_recorded_and_the_command_adds_it(door, command, tmp_path, monkeypatch):
    path, model = save_pack(optimize(llama(), ids(1, 5)), tmp_path / "model.pack"), with_added_tokens(llama())

    def served(**options):
        if door == "load_pack":
            return load_pack(twin_of(model), path, **options)
        torch.compiler.reset()
        return torch.compile(model, backend="warptune", options={"pack": path, **options}, dynamic=True)

    monkeypatch.setenv("WARPTUNE_RECORD", str(missed := tmp_path / "missed.json"))
    with pytest.warns(MissWarning, match="lm_head"):
        served()(ids(2, 3), use_cache=False)
    head = {"op": "matmul", "dtype": "float16", "m": {"min": 1, "max": 8192}, "n": 27, "k": 8}
    assert json.loads(missed.read_text()) == [{"workload": head, "sizes": [6]}]
    before, ran = (
        workloads(path),
        command("tune missed.json --pack model.pack --arch cpu --trials 0 --max-rows 32"),
    )
    assert ran.status == 0 and workloads(path) == sorted([*before, "matmul [1..32]x27x8 float16"])
    fast = served(strict=True)
    fast(x := ids(3, 4), use_cache=False)
    assert_served(fast, model, x, use_cache=False)


def bundle_in(members):
    return next(name for name in members if name.endswith(".zip"))


@pytest.mark.parametrize(
    ("change", "checksum", "message"),
    [
        (lambda index, _: index.update(format_version=3), False, "format version 3"),
        (lambda index, _: index["kernels"].clear(), False, "pack.json does not match its checksum"),
        (lambda _, members: members.pop(bundle_in(members)), True, "it lacks"),
        (lambda _, members: members.update({bundle_in(members): b""}), True, "zip does not match"),
        (lambda index, _: index["kernels"][0].update(new=1), True, "later runtime"),
    ],
)
def test_a_changed_pack_is_refused(pack, change, checksum, message):
    rewrite(pack, change, checksum=checksum)
    with pytest.raises(PackError, match=f"mlp.pack: .*{message}"):
        load_pack(Mlp(), pack)


def test_a_damaged_file_is_refused_or_reads_the_same(pack):
    whole, intact = pack.read_bytes(), contents(pack)
    for at in (*range(0, len(whole), len(whole) // 50), *range(len(whole) - 400, len(whole))):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :]):
            pack.write_bytes(damaged)
            try:
                assert contents(pack) == intact
            except PackError as error:
                assert "mlp.pack: " in str(error) and "damaged" in str(error)


def test_a_pack_cut_short_is_not_taken_for_the_last_bundle_in_it(pack):
    with pytest.raises(warptune.BundleError, match=r"a model's pack.*load_pack"):
        warptune.load(pack)
    pack.write_bytes(pack.read_bytes()[:-1000])
    with pytest.raises(PackError, match="cut short"):
        load_pack(Mlp(), pack)
    with pytest.raises(warptune.BundleError, match="damaged"):
        warptune.load(pack)


def test_a_file_that_cannot_be_added_to_is_not_replaced(pack, command):
    fast, whole = load_pack(Mlp(), pack), pack.read_bytes()
    rewrite(pack, lambda index, _: index.update(format_version=3))
    for content in (pack.read_bytes(), whole[:-1], b"weights"):
        pack.write_bytes(content)
        with pytest.raises(PackError, match="left as it is"):
            save_pack(fast, pack)
        ran = command(f"tune absent.json --pack {pack}")
        assert ran.status == 2 and "left as it is" in ran.err and pack.read_bytes() == content
    pack.write_bytes(b"")
    assert save_pack(fast, pack).read_bytes() == whole


def test_what_is_no_pack_or_has_no_kernel_is_named(tmp_path, kernel_for):
    with pytest.raises(PackError, match=r"absent\.pack: No such file"):
        load_pack(Mlp(), tmp_path / "absent.pack")
    with pytest.raises(PackError, match="one kernel's bundle"):
        load_pack(Mlp(), kernel_for(m=4, n=4, k=4, dtype="float16").save(tmp_path / "kernel.zip"))
    with pytest.raises(PackError, match="takes a model from optimize"):
        save_pack(Mlp(), tmp_path / "mlp.pack")
    with pytest.raises(PackError, match="no layer has a kernel: float32"):
        save_pack(optimize(Mlp().float(), tokens().float()), tmp_path / "mlp.pack")


def test_a_program_needs_the_pack_that_has_its_kernels(pack, tmp_path):
    model, x = Mlp(), tokens()
    program = torch.export.export(load_pack(twin_of(model), pack), (x,))
    assert_served(load_pack(program, pack), model, x)
    other = save_pack(optimize(nn.Linear(8, 3).half(), x), tmp_path / "other.pack")
    with pytest.raises(PackError, match=r"other\.pack lacks kernel"):
        load_pack(program, other)
    with pytest.raises(PackError, match="calls no kernel"):
        load_pack(torch.export.export(model, (x,)), pack)


@pytest.mark.parametrize("strict", [False, True])
def test_a_program_is_exported_and_run_with_gradients_on_but_not_differentiated(pack, strict):
    model, x = Mlp(), tokens()
    fast = load_pack(twin_of(model), pack)
    with torch.enable_grad():
        program = torch.export.export(fast, (x,), strict=strict).module()
        out = program(x)
        with pytest.raises(RuntimeError, match="has no gradient"):
            out.sum().backward()
    assert difference(out, model(x)) < 1e-2 and coverage(fast) == {"served": 2, "missed": {}}
    with pytest.raises(RuntimeError, match="has no gradient"):
        torch.func.jvp(program, (x,), (x,))
