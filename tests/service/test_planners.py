"""A GPU's search runs in several processes, and gives the answers of one."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest
from tests.service.scripted import H100, latency_us

from warptune_schemas.errors import UnsupportedWorkloadError
from warptune_schemas.job import JobOptions, JobRequest
from warptune_schemas.operation import Range
from warptune_schemas.trial import Trial
from warptune_schemas.workload import Matmul
from warptune_service.jobs.helper import Helper
from warptune_service.jobs.planners import Planners
from warptune_service.service import Service
from warptune_tuner import search
from warptune_tuner.devices import device_for
from warptune_tuner.kernels.registry import template_version
from warptune_tuner.search import archive


@pytest.fixture(scope="module")
def planners():
    with closing(Planners(2)) as planners:
        yield planners


def test_planners_fit_the_same_prior(planners):
    text = archive.encode(search.shipped_trials("sm_90")[:400])
    shared, alone = (search.Prior.fit_archive(text, "sm_90", each) for each in (planners.map, map))
    assert shared.trial_count == 400 and shared.dumps() == alone.dumps()


def test_planners_change_no_answer(planners):
    workload = Matmul(m=Range(min=1, max=100), n=4096, k=1024, dtype="bfloat16")
    prior = search.Prior.fit(search.shipped_trials("sm_90")[:400])
    history, options = [], {"trials": 6, "batch": 16, "seed": 0, "prior": prior}
    while batch := search.propose(workload, H100, history, parallel=planners.map, **options):
        assert batch == search.propose(workload, H100, history, **options)
        history += [
            Trial(
                **dict(each),
                device=H100,
                template_version=template_version(each.schedule["template"]),
                status="ok",
                latency_us=latency_us(each),
            )
            for each in batch
        ]
    assert len(history) == sum(search.budgets(workload, H100, 6)) > 16
    assert search.finalists(workload, history, prior, planners.map) == search.finalists(
        workload, history, prior
    )


def test_results_keep_their_order_and_come_from_other_processes(planners):
    assert planners.map(abs, range(-5, 0)) == [5, 4, 3, 2, 1]
    assert planners.map(abs, []) == []
    assert str(os.getpid()) not in planners.map(os.readlink, ["/proc/self"] * 2)


def test_an_error_keeps_its_kind_and_the_planners_go_on(planners):
    with pytest.raises(UnsupportedWorkloadError, match="sm_1"):
        planners.map(device_for, ["cpu", "sm_1"])
    assert planners.map(abs, [-1, -2]) == [1, 2]


def test_the_first_planner_is_preferred_and_another_takes_a_call_while_it_is_busy(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with closing(Planners(2, first := Helper())) as planners, ThreadPoolExecutor(1) as thread:
        assert planners.call(os.getpid) == (own := first.call(os.getpid))
        waiting = thread.submit(planners.call, type(pipe).read_text, pipe)
        with pipe.open("w"):  # This returns once the first planner is reading.
            assert planners.call(os.getpid) not in (own, os.getpid())
        assert waiting.result() == "" and planners.call(os.getpid) == own


def test_an_idle_helper_ends_and_starts_again_for_the_next_call():
    with closing(Helper(idle_seconds=0.2)) as helper:
        process = psutil.Process(helper.call(os.getpid))
        helper.call(time.sleep, 0.5)
        while process.is_running():
            time.sleep(0.05)
        assert helper.call(os.getpid) != process.pid


def test_a_warmed_service_fits_once_and_can_be_closed_meanwhile(settings, caplog):
    options = JobOptions(arch="sm_90", trials=0)
    with Service(settings) as service:
        service.warm(options)
    with Service(settings) as service, caplog.at_level("INFO"):
        assert not service.searcher.has_prior("sm_90")
        service.warm(options), service.warm(JobOptions(device="no such card"))
        workload = Matmul(m=64, n=256, k=256, dtype="float16")
        assert service.submit(JobRequest(workload=workload, arch="sm_90", trials=0)).state == "succeeded"
    assert caplog.messages.count("prior refitted") == 1
