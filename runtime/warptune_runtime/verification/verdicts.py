"""Whether a kernel may give results. One that the tuner never ran is checked once on this host."""

import contextlib
import hashlib
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal, NamedTuple

from warptune_runtime.cards import installed_cards
from warptune_runtime.home import default_home
from warptune_runtime.processor import cpu_device, usable_cores
from warptune_runtime.saving import write_atomically
from warptune_runtime.verification.known_faults import known_fault
from warptune_schemas.bundle import LIBRARY, Bundle

_VERSION = 2
"""Raised when the check changes, so that every kernel meets the new one."""
SECONDS = 60
"""The deadline of a small kernel's check."""
_MOST_PROCESSES, _REFERENCES_PER_PROCESS = 4, 4


class Verdict(NamedTuple):
    outcome: Literal["right", "wrong", "crashed", "unchecked"]
    """Only the first two are kept on disk, as the host may be to blame for the others."""
    cause: str = ""

    @property
    def objection(self) -> str | None:
        """Why the kernel must not run, as the end of a sentence about it."""
        if self.outcome == "right":
            return None
        if self.outcome == "unchecked":
            return f"has never run, and could not be checked here: {self.cause}"
        return f"failed its check on this host: {self.cause}"


_known: dict[str, Verdict] = {}
_checking = threading.Lock()


def _renew_lock() -> None:
    global _checking
    _checking = threading.Lock()


# The thread that held it does not exist after a fork.
os.register_at_fork(after_in_child=_renew_lock)


def needs_check(bundle: Bundle) -> bool:
    """Whether `verdicts` would have to run the kernel."""
    return _recall(bundle) is None


def verdicts(bundles: Sequence[Bundle], ordinal: int | None = None) -> list[Verdict]:
    """For bundles that this host can run. Those with no verdict yet are checked on the GPU `ordinal`.

    Nothing runs in this process, so it may be capturing a graph or tracing, and may fork afterwards.
    """
    if any(map(needs_check, bundles)):
        with _checking:
            waiting = list({_key(each): each for each in bundles if needs_check(each)}.values())
            found = _check_side_by_side(waiting, ordinal)
            found |= _check_in_turn([each for each in waiting if _key(each) not in found], ordinal)
            for key in found:
                _remember(key, found[key])
            return [_recall(each) or found[_key(each)] for each in bundles]
    return [verdict for each in bundles if (verdict := _recall(each))]


def _references(bundle: Bundle) -> int:
    """Buckets share one reference, unless the workload has several sizes."""
    record = bundle.manifest.record
    return len(record.buckets) if record.buckets and record.workload.has_formulas else 1


def _process_count(bundles: Sequence[Bundle]) -> int:
    """A GPU kernel's check is mostly the host's work on its references."""
    references = sum(_references(each) for each in bundles if each.manifest.record.hardware.is_gpu)
    return min(_MOST_PROCESSES, usable_cores() // 2, references // _REFERENCES_PER_PROCESS, len(bundles))


def _check_side_by_side(bundles: Sequence[Bundle], ordinal: int | None) -> dict[str, Verdict]:
    """Only the kernels that pass. Another may have failed for want of memory, so it is tried again alone."""
    if (count := _process_count(bundles)) < 2:
        return {}
    # Dealt in this order, the slow kernels go to different processes.
    ordered = sorted(bundles, key=_references, reverse=True)
    with ThreadPoolExecutor(count) as threads:
        shares = threads.map(lambda first: _check_in_turn(ordered[first::count], ordinal), range(count))
        return {key: each for share in shares for key, each in share.items() if each.outcome == "right"}


def _check_in_turn(bundles: Sequence[Bundle], ordinal: int | None) -> dict[str, Verdict]:
    found: dict[str, Verdict] = {}
    while rest := bundles[len(found) :]:
        found |= zip(map(_key, rest), _run_child(rest, ordinal), strict=False)
    return found


def _key(bundle: Bundle) -> str:
    record = bundle.manifest.record
    if record.arch == "cpu":
        models = [cpu_device().name]
    else:
        models = sorted({card.name for card in installed_cards() if card.arch == record.arch})
    edges = [(each.min, each.max) for each in record.buckets or ()]
    parts = _VERSION, bundle.manifest.checksums[LIBRARY], record.workload.key, edges, models
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:40]


def _path(key: str) -> Path:
    return Path(os.environ.get("WARPTUNE_HOME") or default_home()).expanduser() / "cache" / "checks" / key


def _recall(bundle: Bundle) -> Verdict | None:
    if fault := known_fault(bundle):
        return Verdict("wrong", fault)
    if bundle.manifest.record.check is not None:
        return Verdict("right")
    if (key := _key(bundle)) not in _known:
        # A damaged file counts as absent. A user with no home has none.
        with contextlib.suppress(OSError, ValueError, TypeError, RuntimeError):
            verdict = Verdict(**json.loads(_path(key).read_bytes()))
            if verdict.outcome in ("right", "wrong"):
                _known[key] = verdict
    return _known.get(key)


def _remember(key: str, verdict: Verdict) -> None:
    if verdict.outcome != "unchecked":
        _known[key] = verdict
    if verdict.outcome in ("right", "wrong"):
        # With a read-only home, each process checks for itself.
        with contextlib.suppress(OSError, RuntimeError):
            write_atomically(_path(key), json.dumps(verdict._asdict()).encode())


def _deadline(bundle: Bundle) -> int:
    """Generous for a very poor schedule on a busy host."""
    record = bundle.manifest.record
    return SECONDS + min(3600, int(record.workload.flops / (1e11 if record.hardware.is_gpu else 1e9)))


def _run_child(bundles: Sequence[Bundle], ordinal: int | None) -> list[Verdict]:
    """The verdicts of the first few bundles, and at least of one."""
    tasks = [(Bundle(each.manifest, {LIBRARY: each.files[LIBRARY]}), _deadline(each)) for each in bundles]
    # Imports ignore an entry that is no string, and take an empty one for the working directory.
    path = os.pathsep.join(each or os.curdir for each in sys.path if isinstance(each, str))
    environment = {"PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"}
    try:
        with tempfile.NamedTemporaryFile(prefix="warptune-") as lines:
            done = subprocess.run(
                [sys.executable, "-P", "-m", f"{__package__}.child", lines.name],
                input=pickle.dumps((tasks, ordinal)),
                env=os.environ | environment,
                capture_output=True,
                check=False,
            )
            found = [Verdict(*json.loads(line)) for line in lines]
    except OSError as error:
        return [Verdict("unchecked", f"no process starts for it: {error}")] * len(bundles)
    if len(found) == len(bundles) or (found and not done.returncode):
        return found
    if done.returncode == -signal.SIGALRM:
        return [*found, Verdict("crashed", f"it did not finish within {tasks[len(found)][1]} s")]
    if done.returncode == -signal.SIGKILL:
        return [*found, Verdict("unchecked", "its process was killed; is the host out of memory?")]
    if done.returncode < 0:
        return [*found, Verdict("crashed", f"its process ended with {signal.strsignal(-done.returncode)}")]
    last_words = "".join(done.stderr.decode(errors="replace").strip().splitlines()[-1:])
    cause = f"its process exited with status {done.returncode}: {last_words}"
    return found + [Verdict("unchecked", cause)] * (len(bundles) - len(found))
