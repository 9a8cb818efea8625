"""The search on a made-up machine whose times follow a formula that the estimate does not know."""

import dataclasses
import math
import random
from collections import Counter
from pathlib import Path

import pytest

from warptune_schemas.device import Device
from warptune_schemas.errors import UnsupportedWorkloadError
from warptune_schemas.experts import GroupedMatmul
from warptune_schemas.operation import Range
from warptune_schemas.trial import Trial
from warptune_schemas.workload import Matmul
from warptune_tuner import search
from warptune_tuner.kernels.buckets import buckets
from warptune_tuner.kernels.cuda.arch import reference_device, usable_sms
from warptune_tuner.kernels.registry import check_supported, template_version
from warptune_tuner.kernels.space import Space, identity
from warptune_tuner.kernels.template import Rejected
from warptune_tuner.measure.builder import covers
from warptune_tuner.search import archive, dispatch, shipped
from warptune_tuner.search.bucket import first_of_each_sketch
from warptune_tuner.search.features import plan_point
from warptune_tuner.search.prior import observations

CPU = Device(arch="cpu", name="Model", cores=4, memory_bytes=2**34, l2_bytes=2**20, isa="x86-64-v4")
WORKLOAD = Matmul(m=512, n=512, k=512, dtype="float16")
BEST = {"block_m": 64, "block_n": 128, "block_k": 128, "rows": 6, "vectors": 2, "lanes": 16, "threads": 4}


def slowdown(schedule):
    return math.exp(sum(0.15 * abs(math.log2(schedule[name] / best)) for name, best in BEST.items()))


def measured(candidate, **changes):
    fields = {"status": "ok", "latency_us": candidate.workload.flops / 1e5 * slowdown(candidate.schedule)}
    fields |= {"workload": candidate.workload, "schedule": candidate.schedule, "device": CPU}
    return Trial(**{"template_version": template_version("cpu")} | fields | changes)


def tune(workload, trials, history=(), seed=0, batch=8, **options):
    history = list(history)
    while proposed := search.propose(
        workload, CPU, history, trials=trials, batch=batch, seed=seed, **options
    ):
        assert len(proposed) <= batch
        history += map(measured, proposed)
    return history


@pytest.fixture(scope="module")
def history():
    return tune(WORKLOAD, 64)


@pytest.fixture(scope="module")
def prior():
    rng = random.Random(0)
    shapes = [{axis: rng.choice((256, 384, 768, 1024)) for axis in "mnk"} for _ in range(4)]
    workloads = [Matmul(**shape, dtype="bfloat16") for shape in shapes]
    return search.Prior.fit(trial for each in workloads for trial in tune(each, 64, batch=16, explore=0.3))


def test_search_finds_the_optimum_within_its_budget_and_repeats_nothing(history):
    assert len({identity(trial.schedule) for trial in history}) == len(history) == 64
    assert search.finalists(WORKLOAD, history)[0].schedule == {"template": "cpu", **BEST}


def test_resuming_proposes_what_going_on_would_have(history):
    again = search.propose(WORKLOAD, CPU, history[:16], trials=64, batch=8, seed=0)
    assert [each.schedule for each in again] == [each.schedule for each in history[16:24]]


@pytest.mark.parametrize(("trials", "first"), [(1, 1), (3, 3), (8, 4), (16, 8), (48, 16)])
def test_a_first_batch_leaves_half_of_a_small_budget_for_a_second(trials, first):
    assert len(search.propose(WORKLOAD, CPU, [], trials=trials, batch=16, seed=0)) == first


def test_a_prior_predicts_an_unseen_shape_and_survives_storage(prior):
    assert slowdown(search.predict(WORKLOAD, CPU)[0].schedule) > 1.3
    predicted = search.predict(WORKLOAD, CPU, prior)
    assert slowdown(predicted[0].schedule) < 1.1
    assert search.predict(WORKLOAD, CPU, search.Prior.loads(prior.dumps())) == predicted
    for damaged in (b"", b"junk", prior.dumps()[:-20]):
        with pytest.raises(ValueError):
            search.Prior.loads(damaged)


def test_a_search_that_gains_nothing_stops_early(prior):
    trials = tune(WORKLOAD, 200, prior=prior, stop_early=True)
    assert len(trials) <= 40
    assert min(slowdown(trial.schedule) for trial in trials) == 1


def test_a_space_smaller_than_the_budget_ends():
    assert 1 <= len(tune(Matmul(m=1, n=1, k=1, dtype="int8"), 100)) <= 3


def test_stale_and_foreign_trials_are_ignored(history):
    first = history[0]
    stale = [
        measured(first, template_version=0),
        measured(first, schedule=first.schedule | {"rows": 5}),
        measured(first, schedule=first.schedule | {"retired": 1}),
        measured(first, schedule={"template": "gone"}),
    ]
    assert search.Prior.fit(stale).trial_count == 0
    assert search.finalists(WORKLOAD, stale) == []
    foreign = measured(first, device=CPU.model_copy(update={"name": "Other"}))
    assert tune(WORKLOAD, 16, [*stale, foreign])[5:] == history[:16]


def test_a_schedule_that_failed_once_is_no_finalist(history):
    winner = search.finalists(WORKLOAD, history)[0]
    failed = measured(winner, status="wrong_result", latency_us=None)
    assert winner not in search.finalists(WORKLOAD, [*history, failed, measured(winner)])


def test_every_bucket_is_tried_early_and_has_finalists():
    workload = WORKLOAD.model_copy(update={"m": Range(min=1, max=1000)})
    parts, trials = buckets(workload, CPU), tune(workload, 3)
    assert {trial.workload for trial in trials[:8]} == set(parts)
    assert len(trials) == 3 * len(parts)
    assert {each.workload for each in search.finalists(workload, trials[:1])} == set(parts)
    assert [each.workload for each in search.predict(workload, CPU)] == parts


def test_buckets_tile_any_range():
    rng = random.Random(0)
    for _ in range(60):
        low, high = sorted(int(2 ** rng.uniform(0, rng.choice((8, 30)))) for _ in range(2))
        parts = buckets(WORKLOAD.model_copy(update={"m": Range(min=low, max=high)}), rng.choice((CPU, None)))
        assert [part.m.min for part in parts] == [low, *(part.m.max + 1 for part in parts[:-1])]
        assert parts[-1].m.max == high
        assert len(parts) <= 60


def test_only_the_buckets_of_the_named_sizes_get_the_whole_budget():
    workload = WORKLOAD.model_copy(update={"m": Range(min=1, max=1000)})
    counts = Counter(trial.workload.m.max for trial in tune(workload, 10, sizes=[7]))
    assert counts == {4: 3, 32: 10, 256: 3, 1000: 3}


def test_every_seed_holds_listed_values():
    space = Space(Matmul(m=37, n=5, k=300, dtype="uint8"), CPU)
    reasons = [plan.reason for plan in map(space.plan, space.seeds) if isinstance(plan, Rejected)]
    assert len(reasons) < len(space.seeds)
    assert not [reason for reason in reasons if "must be one of" in reason]


@pytest.mark.parametrize(
    ("changes", "device", "words"),
    [
        ({"m": 2**30}, CPU, "GiB of memory for its tensors,"),
        ({"m": 2**20}, CPU, "and their check"),
        ({}, CPU.model_copy(update={"arch": "sm_70"}), "start at sm_75"),
        ({"dtype": "bfloat16"}, CPU.model_copy(update={"arch": "sm_75"}), "bfloat16 needs sm_80"),
        ({"dtype": "tfloat32"}, CPU.model_copy(update={"arch": "sm_75"}), "tfloat32 needs sm_80"),
        ({"out_dtype": "bfloat16"}, CPU.model_copy(update={"arch": "sm_75"}), "bfloat16 needs sm_80"),
        ({"dtype": "float8_e5m2"}, CPU.model_copy(update={"arch": "sm_86"}), "needs sm_89"),
    ],
)
def test_what_cannot_run_is_refused_with_the_cause(changes, device, words):
    with pytest.raises(UnsupportedWorkloadError, match=words):
        check_supported(WORKLOAD.model_copy(update=changes), device)


def test_an_archive_keeps_trials_and_skips_a_torn_line(history):
    trials = [*history, measured(history[0], status="timeout", latency_us=None)]
    text = archive.encode(trials)
    read = list(archive.decode(text + text[:50]))
    assert [(each.schedule, each.status) for each in read] == [
        (each.schedule, each.status) for each in trials
    ]
    times = [each.latency_us for each in history]
    assert [each.latency_us for each in read[:-1]] == pytest.approx(times, rel=5e-4)


def test_a_fit_from_an_archives_groups_is_the_fit_from_its_trials(history):
    other = tune(Matmul(m=256, n=512, k=384, dtype="float16"), 16)
    text = "".join(map(archive.encode, (history[:30], other, history[30:])))
    assert [len(list(archive.decode(group))) for group in archive.groups(text)] == [64, 16]
    assert search.Prior.fit_archive(text).dumps() == search.Prior.fit(archive.decode(text)).dumps()


@pytest.mark.parametrize("schedule", [{}, {"rows": 4}, {"template": 7}, {"template": "gone"}])
def test_an_imported_trial_of_no_installed_template_does_not_stop_a_fit(history, schedule):
    text = archive.encode([*history, measured(history[0], schedule=schedule)])
    assert search.Prior.fit_archive(text).trial_count == len(history)


def test_an_archive_of_format_1_still_opens():
    first, second = archive.read(Path(__file__).parent / "fixtures/trials-format-1.jsonl")
    assert (first.workload, first.schedule, first.latency_us) == (
        WORKLOAD,
        {"template": "cpu", "rows": 4},
        12.5,
    )
    assert (second.status, second.latency_us, second.device) == ("crashed", None, CPU)


def test_shipped_trials_are_found_by_arch(history, tmp_path, monkeypatch):
    monkeypatch.setattr(shipped, "FOLDER", tmp_path)
    archive.write(tmp_path / "cpu.jsonl.xz", history)
    assert search.shipped_trials("sm_80") == []
    assert search.Prior.fit(search.shipped_trials("CPU")).trial_count == 64


def test_a_gpu_with_no_shipped_trials_borrows_the_nearest_archs(tmp_path, monkeypatch):
    monkeypatch.setattr(shipped, "FOLDER", tmp_path)
    for arch in ("sm_80", "sm_90"):
        archive.write(tmp_path / f"{arch}.jsonl.xz", [])
    archs = ("cpu", "sm_75", "sm_80", "sm_89", "9.0", "sm_120")
    assert [shipped.lender(arch) for arch in archs] == [None, "sm_80", "sm_80", "sm_90", "sm_90", "sm_90"]


def test_another_archs_trials_guide_a_prediction_until_its_own_say_otherwise():
    def trials(arch, best_stages):
        device = reference_device(arch)
        for size in (384, 512, 768, 1024):
            workload = Matmul(m=size, n=1024, k=2048, dtype="float16")
            space = Space(workload, device)
            for seed in [seed for seed in space.seeds if seed["template"] == "mma"][:40]:
                if not isinstance(plan := space.plan(seed), Rejected):
                    yield Trial(
                        workload=workload, schedule=seed, device=device, template_version=space.version(seed),
                        status="ok", latency_us=plan.estimate_us * (1 + (seed["stages"] != best_stages)),
                    )  # fmt: skip

    workload, l40s = Matmul(m=640, n=1024, k=2048, dtype="float16"), reference_device("sm_89")
    among = [seed for seed in Space(workload, l40s).seeds if seed["template"] == "mma"]
    for theirs, ours in ((3, 5), (5, 3)):
        borrowed = search.Prior.fit(trials("sm_90", theirs), "sm_89")
        both = search.Prior.fit([*trials("sm_90", theirs), *trials("sm_89", ours)], "sm_89")
        assert (len(borrowed.winners), len(both.winners)) == (0, 4)
        chosen = [search.predict(workload, l40s, prior, among=among)[0] for prior in (borrowed, both)]
        assert [each.schedule["stages"] for each in chosen] == [theirs, ours]


@pytest.mark.parametrize("path", sorted(shipped.FOLDER.glob("*.xz")), ids=lambda path: path.name)
def test_shipped_trials_are_small_and_still_plan(path):
    """Fails when a change of knobs or versions has retired them: collect them again."""
    sample = archive.read(path)[::50]
    assert path.stat().st_size <= 1_500_000
    usable = sum(len(observations(Space(trial.workload, trial.device), [trial])) for trial in sample)
    assert usable >= 0.8 * len(sample)


H100 = reference_device("sm_90")


def test_a_first_batch_is_no_set_of_near_twins():
    workload = Matmul(m=300, n=5120, k=3072, dtype="float16")
    prior = search.Prior.fit(search.shipped_trials("sm_90")[:1600])
    batch = search.propose(workload, H100, [], trials=48, batch=16, seed=0, prior=prior)
    sketch = (
        "template",
        "swap",
        "tile_p",
        "tile_q",
        "tile_k_bytes",
        "consumers",
        "split_k",
        "cluster_p",
        "cluster_q",
    )
    assert len({tuple(each.schedule.get(name) for name in sketch) for each in batch}) >= 12


def test_a_range_is_served_in_finer_buckets_that_follow_its_waves():
    """On a card that runs each schedule in exactly its estimated time."""
    workload = Matmul(m=Range(min=800, max=1600), n=4096, k=4096, dtype="bfloat16")

    def estimate_us(schedule, size):
        plan = Space(workload.with_span(1, size), H100).plan(schedule)
        return math.inf if isinstance(plan, Rejected) else plan.estimate_us

    history = [
        Trial(
            **dict(each),
            device=H100,
            template_version=template_version(each.schedule["template"]),
            status="ok",
            latency_us=estimate_us(each.schedule, each.workload.max_size),
        )
        for each in search.propose(workload, H100, [], trials=3, batch=48, seed=0)
    ]
    contenders = search.finalists(workload, history)
    parts = sorted({each.workload for each in contenders}, key=lambda part: part.max_size)
    assert covers(workload, parts)
    assert len(parts) > len(buckets(workload, H100))
    for size in range(800, 1600, 50):
        entered = [each.schedule for each in contenders if each.workload.m.min <= size <= each.workload.m.max]
        best_us = min(estimate_us(trial.schedule, size) for trial in history)
        assert min(estimate_us(schedule, size) for schedule in entered) <= 1.1 * best_us


@pytest.mark.parametrize(("cluster", "sms"), [(1, 132), (2, 132), (3, 117), (4, 120), (6, 102), (8, 120)])
def test_one_wave_of_clusters_is_what_an_h100_was_seen_to_hold(cluster, sms):
    assert usable_sms(H100, cluster) == sms


def test_only_a_range_with_many_close_buckets_gets_fewer_trials():
    def trials(top, **sizes):
        workload = Matmul(m=Range(min=1, max=top), n=4096, k=4096, dtype="bfloat16")
        return search.default_trials(workload, H100, **sizes)

    assert (trials(64), trials(8192), trials(8192, sizes=[1])) == (6, 3, 48)


def test_a_family_that_the_model_underrates_is_found_before_the_search_stops():
    """On a card where splitting k is far faster than its estimate says."""
    workload = Matmul(m=512, n=4096, k=8192, dtype="float16")
    space = Space(workload, H100)

    def trial(schedule):
        us = space.plan(schedule).estimate_us * (0.7 if schedule["split_k"] > 1 else 1)
        fields = {"device": H100, "template_version": space.version(schedule), "status": "ok"}
        return Trial(workload=workload, schedule=schedule, latency_us=us, **fields)

    legal = [each for each in space.seeds if not isinstance(space.plan(each), Rejected)]
    unsplit = sorted(
        (each for each in legal if each["split_k"] == 1), key=lambda each: trial(each).latency_us
    )
    history = [trial(each) for each in unsplit[:24]]
    batch = search.propose(workload, H100, history, trials=48, batch=8, seed=0, stop_early=True, explore=0)
    assert any(each.schedule["split_k"] > 1 for each in batch)


@pytest.fixture(scope="module")
def small_prior():
    return search.Prior.fit(search.shipped_trials("sm_90")[:1600])


def test_a_prediction_avoids_what_the_models_disagree_on(small_prior):
    prior = small_prior
    space = Space(Matmul(m=300, n=5120, k=3072, dtype="float16"), H100)
    points = list(filter(None, (plan_point(space, each) for each in space.seeds[:40])))
    scores = prior.pessimistic_scores(points)
    # The models' mean is centred on zero, so what is left is their disagreement.
    assert len(prior.critics) == 4 and scores.mean() > 0.01
    assert (search.Prior.loads(prior.dumps()).pessimistic_scores(points) == scores).all()
    agreeing = dataclasses.replace(prior, critics=[(prior.model.trees(), prior.model.trust)])
    plain = prior.scores(points)
    assert agreeing.pessimistic_scores(points) == pytest.approx(plain - plain.mean())


def test_a_predicted_tile_contends_just_past_a_full_one(small_prior):
    """At 192 rows the measured tile fills one wave. At 136 it takes as long, and narrower tiles do not."""
    workload = Matmul(m=Range(min=129, max=192), n=5120, k=3328, dtype="bfloat16")
    space, prior = Space(workload, H100), small_prior
    points = filter(None, (plan_point(space, each) for each in space.seeds))
    plain = [each for each in points if each.schedule["template"] == "wgmma" and not each.schedule["swap"]]
    tried = sorted(
        (each for each in plain if each.schedule["split_k"] == 1), key=lambda each: each.log_estimate
    )[:6]
    fields = {
        "workload": workload,
        "device": H100,
        "template_version": template_version("wgmma"),
        "status": "ok",
    }
    history = [Trial(**fields, schedule=each.schedule, latency_us=each.plan.estimate_us) for each in tried]

    def estimates_us(contenders):
        first = Space(workload.with_span(1, 136), H100)
        plans = [first.plan(each.schedule) for each in contenders if each.workload.m.min == 129]
        return [plan.estimate_us for plan in plans if not isinstance(plan, Rejected)]

    with_prior, without = (search.finalists(workload, history, each) for each in (prior, None))
    assert min(estimates_us(with_prior)) < 0.9 * min(estimates_us(without))
    parts = sorted({each.workload for each in with_prior}, key=lambda part: part.max_size)
    measured = {
        each.workload for each in with_prior if each.schedule in [trial.schedule for trial in history]
    }
    assert covers(workload, parts) and measured == set(parts)


@pytest.mark.parametrize("later_buckets_crash", [False, True])
@pytest.mark.parametrize(("n", "k"), [(8, 512), (4096, 4096)])
def test_every_size_of_a_range_has_contenders(n, k, later_buckets_crash, small_prior):
    workload, history = Matmul(m=Range(min=1, max=400), n=n, k=k, dtype="bfloat16"), []
    while batch := search.propose(workload, H100, history, trials=6, batch=64, seed=0, prior=small_prior):
        for each in batch:
            space = Space(each.workload, H100)
            result = {"status": "ok", "latency_us": space.plan(each.schedule).estimate_us}
            if later_buckets_crash and each.workload.m.min > 1:
                result = {"status": "crashed"}
            history.append(
                Trial(**dict(each), device=H100, template_version=space.version(each.schedule), **result)
            )
    counts = Counter(each.workload for each in search.finalists(workload, history, small_prior))
    assert covers(workload, list(counts))
    assert later_buckets_crash or min(counts.values()) >= 2


def test_a_clear_favourite_still_has_a_runner_up_that_needs_no_build():
    schedules = [{"template": "mma", "tile_p": rows} for rows in (16, 32, 64)]
    best, _, built = keys = list(map(identity, schedules))
    times = dict(zip(keys, (1.0, 1.5, 2.0), strict=True))
    assert dispatch._favourites(times, measured={best}, built={best, built}) == schedules[::2]


def test_a_new_knob_leaves_the_shipped_schedules_legal():
    """Stored schedules lack it, so each template that lists it needs a default."""
    samples = {(each.workload, each.schedule["template"]): each for each in search.shipped_trials("sm_90")}
    for trial in samples.values():
        plan = Space(trial.workload, trial.device).plan(trial.schedule)
        assert not isinstance(plan, Rejected), f"{trial.workload}: {plan.reason}"


@pytest.mark.parametrize(("rows", "twin_contends"), [(256, False), (32768, True)])
def test_with_many_routed_rows_a_slower_finish_of_the_leader_contends(rows, twin_contends):
    h100 = reference_device("sm_90")
    workload = GroupedMatmul(m=rows, groups=128, n=2048, k=768, dtype="bfloat16")
    space = Space(workload, h100)
    leader = search.predict(workload, h100)[0].schedule
    finishes = [
        each
        for each in space.neighbours(leader)
        if len(first_of_each_sketch([leader, each], 2)) == 1 and not isinstance(space.plan(each), Rejected)
    ]
    *others, twin, slow = finishes
    times = [(leader, 100), *((each, 105) for each in others), (twin, 110), (slow, 120)]
    fields = {"workload": workload, "device": h100, "status": "ok", "template_version": space.version(leader)}
    history = [Trial(schedule=schedule, latency_us=us, **fields) for schedule, us in times]
    contenders = [each.schedule for each in search.finalists(workload, history)]
    assert (twin in contenders) == twin_contends and slow not in contenders
