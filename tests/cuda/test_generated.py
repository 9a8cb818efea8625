"""Generated code may change only with its template's version, which is what retires stored binaries.

After raising a version or adding a case, record the new hashes: python -m tests.cuda.test_generated
"""

import hashlib
import json
from pathlib import Path

import pytest
from tests.cuda.cases import CASES
from tests.cuda.harness import BY_NAME

from warptune_tuner.kernels.cuda.codegen import device_source

HASHES = Path(__file__).parent / "fixtures" / "generated.json"


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def generated(name):
    """Return what the code was generated from, and its hash. A random case changes with the knobs."""
    case = CASES[name]
    templates = sorted({each.schedule["template"] for each in case.candidates})
    versions = [f"{template} {BY_NAME[template].version}" for template in templates]
    schedules = json.dumps([(each.workload.key, each.schedule) for each in case.candidates], sort_keys=True)
    source = device_source([plan.program() for plan in case.plans], case.arch)
    return [", ".join([*versions, case.arch, digest(schedules)[:8]]), digest(source)]


@pytest.mark.parametrize("name", CASES)
def test_generated_code_changes_only_with_its_version(name):
    origin, code = generated(name)
    recorded_origin, recorded_code = json.loads(HASHES.read_text()).get(name, (None, None))
    assert origin == recorded_origin, "the case or its template's version is new, so record the hashes"
    assert code == recorded_code, "the code has changed, so raise its template's version"


def test_every_template_is_watched():
    assert {each.schedule["template"] for case in CASES.values() for each in case.candidates} == set(BY_NAME)


if __name__ == "__main__":
    before = json.loads(HASHES.read_text())
    now = {name: generated(name) for name in CASES}
    kept = {name: before[name] if before.get(name, [0])[0] == row[0] else row for name, row in now.items()}
    HASHES.write_text(
        "{\n" + ",\n".join(f'  "{name}": {json.dumps(row)}' for name, row in kept.items()) + "\n}\n"
    )
