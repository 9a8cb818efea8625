"""Generated code may change only with its template's version, which is what retires stored binaries.

After raising a version, record the new hashes: python -m tests.cuda.test_generated
"""

import hashlib
import json
from pathlib import Path

import pytest
from tests.cuda.cases import DIRECTED
from tests.cuda.harness import BY_NAME

from warptune_tuner.kernels.cuda.codegen import device_source

HASHES = Path(__file__).parent / "fixtures" / "generated.json"
WATCHED = (
    "wgmma-pingpong", "wgmma-split-multicast", "wgmma-transposed", "wgmma-cp-async", "wgmma-fp8-quantised",
    "wgmma-int4-registers", "wgmma-xor", "wgmma-im2col", "wgmma-nchw-patch", "wgmma-nchw-planes",
    "gate-wgmma", "dynamic-overhang", "mma-split-repacked", "mma-transposed", "mma-sm80-conv",
    "direct-warps-k", "direct-streaming", "stencil-depthwise", "stencil-nchw",
    "chain-float16", "chain-int4", "weights-uint4", "weights-nvfp4", "weights-mma-uint8",
    "scaled-wgmma", "grouped-wgmma-swap", "moe-wgmma", "moe-mma",
    "turing-float16", "turing-and", "turing-chain", "w8a8-wgmma", "w8a8-moe-mma",
)  # fmt: skip


def generated(name):
    case = DIRECTED[name]
    source = device_source([plan.program() for plan in case.plans], case.arch)
    version = BY_NAME[case.candidates[0].schedule["template"]].version
    return [version, hashlib.sha256(source.encode()).hexdigest()[:16]]


@pytest.mark.parametrize("name", WATCHED)
def test_generated_code_changes_only_with_its_version(name):
    (version, digest), (recorded_version, recorded) = generated(name), json.loads(HASHES.read_text())[name]
    assert version == recorded_version, f"record the hashes of version {version}"
    assert digest == recorded, "the code has changed, so raise its template's version"


def test_every_template_is_watched():
    assert {DIRECTED[name].candidates[0].schedule["template"] for name in WATCHED} == set(BY_NAME)


if __name__ == "__main__":
    before = json.loads(HASHES.read_text())
    now = {name: generated(name) for name in WATCHED}
    kept = {name: before[name] if before.get(name, [0])[0] == row[0] else row for name, row in now.items()}
    HASHES.write_text(
        "{\n" + ",\n".join(f'  "{name}": {json.dumps(row)}' for name, row in kept.items()) + "\n}\n"
    )
