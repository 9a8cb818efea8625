import hashlib
import json
import zipfile

import pytest
import torch
from tests.torch.frontends.test_transformers import gpt2, ids, llama
from tests.torch.helpers import (
    Mlp,
    assert_served,
    behind_a_branch,
    bottleneck,
    coverage,
    optimize,
    tokens,
    twin_of,
)
from torch import nn

import warptune
from warptune.torch import PackError, save_pack
from warptune_runtime.torch import load_pack
from warptune_runtime.torch.dispatch.report import difference
from warptune_runtime.torch.pack import loading as packs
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


def as_for(device):
    return lambda index, _: index["variants"][0].update(device=device.model_dump())


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_a_pack_serves_a_fresh_model_with_other_weights(make, tmp_path, monkeypatch):
    tuned = optimize(*make())
    path = save_pack(tuned, tmp_path / "model.pack")
    monkeypatch.delenv("WARPTUNE_SERVER")
    model, x = make()
    fast = load_pack(twin_of(model), path, strict=True)
    assert_served(fast, model, x[:1])
    assert coverage(fast)["served"] and not hasattr(model, "warptune_report")
    assert fast.warptune_report.decisions == tuned.warptune_report.decisions
    assert save_pack(fast, tmp_path / "again.pack").read_bytes() == path.read_bytes()


def test_sizes_that_pytorch_kept_stay_with_it(tmp_path, monkeypatch):
    monkeypatch.setattr("warptune.torch.tuner.race", lambda kernel, form, size, _: 2 if size < 5 else 0.5)
    path = save_pack(optimize(Mlp(), tokens(), min_speedup=1), tmp_path / "mlp.pack")
    fast = load_pack(twin_of(model := Mlp()), path, strict=True)
    assert_served(fast, model, tokens(4))
    for rows, reason in ((5, "not faster"), (33, "max_rows")):
        with pytest.raises(warptune.torch.MissError, match=reason):
            fast(tokens(rows))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: setattr(model, "up", nn.Linear(8, 16)), r"up.weight is \[16, 8\] .* and \[8, 8\]"),
        (lambda model: setattr(model.down, "bias", None), "down.bias is absent here"),
        (lambda model: setattr(model, "more", nn.Linear(8, 8)), "more.weight .* absent in the pack"),
        (lambda model: model.bfloat16(), "up.weight is bfloat16 here, and float16 in the pack"),
        (lambda model: setattr(model, "gain", 2.0), "the model does not run the code"),
        (lambda model: setattr(model.up, "forward", torch.relu), "does not run the code"),
        (lambda model: model.to("meta"), "no kernels for meta, only for cpu"),
    ],
)
def test_a_model_that_does_not_match_is_named(pack, change, message):
    change(model := Mlp())
    with pytest.raises(PackError, match=f"mlp.pack.*{message}"):
        load_pack(twin_of(model), pack)


def test_a_pack_gathers_devices_and_dtypes_and_picks_its_own(pack):
    rewrite(pack, as_for(reference_device("sm_90")))
    with pytest.raises(PackError, match=r"no kernels for cpu, .* only for sm_90, NVIDIA H100"):
        load_pack(Mlp(), pack)
    for dtype in (torch.float16, torch.bfloat16, torch.float16):
        save_pack(optimize(Mlp().to(dtype), tokens().to(dtype)), pack)
    assert [each.device.arch for each in packs.read_pack(pack).index.variants] == ["sm_90", "cpu", "cpu"]
    for dtype in (torch.float16, torch.bfloat16):
        model = Mlp().to(dtype)
        assert_served(load_pack(twin_of(model), pack), model, tokens().to(dtype))
    with pytest.raises(PackError, match=r"and float16 in the pack; .* and bfloat16 in the pack; load the"):
        load_pack(Mlp().float(), pack)
    with pytest.warns(UserWarning, match="another model's pack; its kernels for NVIDIA H100.* are gone"):
        save_pack(optimize(Mlp().up, tokens()), pack)
    assert len(packs.read_pack(pack).index.variants) == 1


def test_another_gpu_of_the_arch_is_used_only_for_want_of_its_own_and_with_a_warning(pack, monkeypatch):
    h100, read = reference_device("sm_90"), packs.read_pack(pack)
    h200, [variant] = h100.model_copy(update={"name": "NVIDIA H200"}), read.index.variants
    monkeypatch.setattr(packs, "local_gpus", lambda: [h200])

    def choose(*devices):
        variants = [variant.model_copy(update={"device": device}) for device in devices]
        held = packs.Pack(read.index.model_copy(update={"variants": variants}), read.bundles)
        return packs._choose(held, pack, torch.device("cuda", 0), variant.dtypes).device

    assert choose(h100, h200, variant.device) == h200
    with pytest.warns(UserWarning, match="no kernels for NVIDIA H200.*using those for NVIDIA H100"):
        assert choose(variant.device, h100) == h100
    with pytest.raises(PackError, match="no kernels for sm_90, NVIDIA H200"):
        choose(reference_device("sm_80"))


def bundle_in(members):
    return next(name for name in members if name.endswith(".zip"))


@pytest.mark.parametrize(
    ("change", "checksum", "message"),
    [
        (lambda index, _: index.update(format_version=2), False, "format version 2"),
        (lambda index, _: index["tensors"].clear(), False, "pack.json does not match its checksum"),
        (lambda _, members: members.pop(bundle_in(members)), True, "it lacks"),
        (lambda _, members: members.update({bundle_in(members): b""}), True, "zip does not match"),
        (lambda index, _: index["variants"][0]["entries"][0]["form"].update(new=1), True, "later runtime"),
    ],
)
def test_a_changed_pack_is_refused(pack, change, checksum, message):
    rewrite(pack, change, checksum=checksum)
    with pytest.raises(PackError, match=f"mlp.pack: .*{message}"):
        load_pack(Mlp(), pack)


def test_a_damaged_file_is_refused_or_reads_the_same(pack):
    whole, intact = pack.read_bytes(), packs.read_pack(pack)
    for at in (*range(0, len(whole), len(whole) // 50), *range(len(whole) - 400, len(whole))):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :]):
            pack.write_bytes(damaged)
            try:
                assert packs.read_pack(pack) == intact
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
    rewrite(pack, lambda index, _: index.update(format_version=2))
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
    with pytest.raises(PackError, match="a model that optimize"):
        save_pack(Mlp(), tmp_path / "mlp.pack")
    with pytest.raises(PackError, match="no layer has a kernel: float32"):
        save_pack(optimize(Mlp().float(), tokens().float()), tmp_path / "mlp.pack")


def test_a_program_needs_the_pack_that_has_its_kernels(pack, tmp_path):
    model, x = Mlp(), tokens()
    program = torch.export.export(load_pack(twin_of(model), pack), (x,))
    assert_served(load_pack(program, pack), model, x)
    other = save_pack(optimize(model.up, x), tmp_path / "other.pack")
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
