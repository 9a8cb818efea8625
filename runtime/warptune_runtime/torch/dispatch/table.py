"""The kernels of one model, or of what the backend compiles with one set of options."""

import contextlib
import itertools
import uuid
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from warptune_runtime.errors import MissError
from warptune_runtime.torch import private
from warptune_runtime.torch.dispatch.coverage import Coverage, Miss, Place, describe
from warptune_runtime.torch.dispatch.custom_op import OpRunner, name_of
from warptune_runtime.torch.dispatch.obstacles import NOT_DENSE, PLAIN, TRACED, are_dense, obstacle
from warptune_runtime.torch.dispatch.report import Decision
from warptune_runtime.torch.dispatch.route import ARGUMENT_ERRORS, Absence, EagerRunner, Route
from warptune_runtime.torch.dispatch.source import Choice, KernelSource, Request
from warptune_runtime.torch.dispatch.survey import Need, Survey
from warptune_runtime.torch.ops.base import (
    Call,
    LayerKey,
    NoPlanError,
    Plan,
    Product,
    example_of,
    static_size,
)
from warptune_runtime.torch.ops.functions import BareProductError
from warptune_runtime.torch.ops.linear import Linear
from warptune_runtime.torch.weights.torchao_dynamic import unwrapped

TF32 = "float32 would be rounded to tfloat32; use a 16-bit dtype, or allow_tf32=True"
QUANTISED = "its weights are quantised, so the kernel serves every size"
_MAX_CACHED_CALLS = 4096
_UNCOUNTED = Miss("the call is empty, or is part of a survey")

tables: "weakref.WeakValueDictionary[str, KernelTable]" = weakref.WeakValueDictionary()
"""By name. A graph can hold only constants, so it refers to a table that way."""
_serials = itertools.count()


def miss_for(error: NoPlanError) -> Miss:
    return Miss(str(error), is_allowed=isinstance(error, BareProductError))


class KernelTable:
    def __init__(
        self, sources: Sequence[KernelSource], allow_tf32: bool | None = None, batch_invariant: bool = False
    ) -> None:
        """Earlier sources are preferred, and the last is asked to tune."""
        self.sources, self.allow_tf32, self.batch_invariant = list(sources), allow_tf32, batch_invariant
        self.origin = uuid.uuid4()
        """What it has in common with its copies and pickles."""
        self.coverage = Coverage()
        self.survey: Survey | None = None
        self.weight_shapes: frozenset[tuple[int, ...]] = frozenset()
        """Those of the model's matrices, each sorted. They identify a cast, masked or joined weight."""
        self.is_host_bound = False
        """Whether to save the host's time first. A kernel then also runs where it is barely the slower."""
        self._start()

    def _start(self) -> None:
        self._routes: dict[tuple[LayerKey, torch.device, bool], Route] = {}
        self._calls: dict[Hashable, tuple[Plan, EagerRunner] | Miss] = {}
        """What became of earlier eager calls, by their signatures."""
        self.name = str(next(_serials))
        tables[self.name] = self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_routes": None, "_calls": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()

    @private.never_compiled
    def run(self, call: Call, layer: Place) -> Tensor | Miss:
        """The call's result, or if PyTorch has to run it, the miss, which has been counted."""
        if (reason := obstacle(call.tensors())) and not call.is_required:
            try:
                plain = unwrapped(call)
            except NoPlanError as error:
                return self.refuse(layer, miss_for(error))
            return self.refuse(layer, Miss(reason)) if plain is call else self.run(plain, layer)
        if private.autocast_enabled():
            call = call.autocast()
        if reason or private.dispatch_mode_count() or type(x := call.x) in TRACED:
            return self._plan_and_run(call, layer, None, is_traced=True)
        try:
            signature = (call.signature(), _tf32_settings()) if x.dtype is torch.float32 else call.signature()
            known: Any = self._calls.get(signature)
            if type(known) is tuple:
                plan: Plan = known[0]
                return private.unviewed(plan.run(call, known[1]))
        except ARGUMENT_ERRORS:
            # Nothing was launched. Planning again either finds another way or names the cause.
            return self._plan_and_run(call, layer, None)
        if isinstance(known, Miss):
            self.coverage.miss(layer, known)
            return known
        return self._plan_and_run(call, layer, signature)

    def _plan_and_run(
        self, call: Call, layer: Place, signature: Hashable, is_traced: bool = False
    ) -> Tensor | Miss:
        """With a signature, the outcome is kept for later calls."""
        try:
            plan, route = self.resolve(call)
        except NoPlanError as error:
            if call.is_required:
                raise MissError(describe(layer, miss_for(error))) from None
            return self.refuse(layer, miss_for(error))
        size = static_size(plan)
        if self.survey is not None and size != 0 and _is_counted():
            self.survey.note(call, plan, layer)
        can_run = call.is_required and route.choice_at(size) and not call.x.is_meta
        if size == 0 or (self.survey is not None and not can_run):
            return call.x.new_zeros(plan.shape) if call.is_required else _UNCOUNTED
        found = route.pick(size or example_of(plan.size))
        if is_traced and (
            call.is_required or not isinstance(found, Miss) or (size is None and route.choices)
        ):
            return plan.run(call, OpRunner(plan.key, name_of(route, self.name)))
        if isinstance(found, Miss):
            if _is_counted():
                route.count(layer, found)
            self._remember(signature, found)
            return found
        self._remember(signature, (plan, runner := EagerRunner(route, found, plan.size)))
        return private.unviewed(plan.run(call, runner))

    @private.never_compiled
    def run_linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, layer: Place, is_kn: bool = False
    ) -> Tensor | Miss:
        """`run` for a plain linear layer. Eager models wait for the host, so a repeat does little."""
        if type(x) is not Tensor or x.is_nested or not private.is_undisturbed(x, weight, bias):
            return self.run(Linear(x, (weight,), (bias,), is_kn), layer)
        # A kernel checks the rest, and refuses what it cannot take.
        kind: Any = x.shape, x.dtype, x.get_device(), weight.shape, type(weight), type(bias), is_kn
        known: Any = self._calls.get(kind)
        if type(known) is tuple:
            out: Tensor = known[1].launch((x, weight) if bias is None else (x, weight, bias), known[0].shape)
            if out is not None:
                return out
        elif isinstance(known, Miss):
            self.coverage.miss(layer, known)
            return known
        result = self.run(call := Linear(x, (weight,), (bias,), is_kn), layer)
        is_plain = PLAIN.issuperset((type(weight), type(bias))) and are_dense(call.tensors())
        # Whether float32 may be rounded can change between calls.
        if is_plain and weight.is_contiguous() and x.dtype is not torch.float32:
            self._remember(kind, self._calls.get(call.signature()))
        return result

    def _remember(self, signature: Hashable, outcome: tuple[Plan, EagerRunner] | Miss | None) -> None:
        if signature is not None and outcome and self.survey is None:
            if len(self._calls) >= _MAX_CACHED_CALLS:
                self._calls.clear()
            self._calls[signature] = outcome

    def refuse(self, layer: Place, miss: Miss) -> Miss:
        """Count a call that no kernel can serve."""
        if self.survey is not None:
            self.survey.refuse(layer, miss.reason)
        elif _is_counted():
            self.coverage.miss(layer, miss)
        return miss

    def resolve(self, call: Product, any_size: bool = False) -> tuple[Plan, Route]:
        """The best of the call's plans that has a kernel, or could get one. Raises `NoPlanError`."""
        if not are_dense(call.tensors()):
            raise NoPlanError(NOT_DENSE)
        found = [(plan, self.route(plan.key, call.x.device)) for plan in call.plans()]
        if self.can_tune and self.survey is not None:
            return found[0]
        if found[0][1].choice_at(None):
            # Its limit holds, though a kernel for any size of image might take a larger batch.
            found = [each for each in found if each[0].key != found[0][0].key.for_any_size()]
        served = (each for each in found if each[1].choice_at(None if any_size else static_size(each[0])))
        return next(served, next((each for each in found if each[1].choices), found[0]))

    @property
    def can_tune(self) -> bool:
        return any(source.can_tune for source in self.sources)

    @property
    def is_batch_invariant(self) -> bool:
        """Whether that was asked for, or a pack has such kernels."""
        return self.batch_invariant or any(
            each.is_batch_invariant for source in self.sources for each in source.choices
        )

    def offers(self, plan: Plan, route: Route, any_size: bool = False) -> bool:
        """Whether the plan has a kernel, or will have one after the survey."""
        if self.can_tune and self.survey is not None and route.absence != Absence(TF32):
            return True
        return route.choice_at(None if any_size else static_size(plan)) is not None

    def route(self, key: LayerKey, device: torch.device) -> Route:
        rounds = key.workload.dtype == "tfloat32" and key.allows_tf32(device)
        if (key, device, rounds) not in self._routes:
            found = [choice for source in self.sources for choice in source.find(key.workload, device)]
            if self.batch_invariant and hasattr(key.workload, "batch_invariant"):
                found = [choice for choice in found if choice.is_batch_invariant]
            choices = [choice for choice in found if self._may_round(key, choice.allow_tf32, rounds)]
            absence = self._refusal(key) if choices else self._absence(key, rounds)
            self._routes[key, device, rounds] = Route(
                key, device, choices, self.coverage, absence, self.batch_invariant, self.is_host_bound
            )
        return self._routes[key, device, rounds]

    def _may_round(self, key: LayerKey, kernels_setting: bool | None, pytorchs_setting: bool) -> bool:
        settings = self.allow_tf32, kernels_setting, pytorchs_setting
        return key.workload.dtype != "tfloat32" or next(each for each in settings if each is not None)

    def _absence(self, key: LayerKey, rounds: bool) -> Absence:
        if not self._may_round(key, None, rounds):
            return Absence(TF32)
        return self._refusal(key) or Absence(self.sources[-1].missing, is_tunable=True)

    def _refusal(self, key: LayerKey) -> Absence | None:
        """Why the last request for a kernel brought none, even if other sizes have one."""
        reason = self.sources[-1].refusals.get(key.workload)
        return Absence(reason) if reason else None

    @contextlib.contextmanager
    def surveying(self) -> Iterator[Survey]:
        """Note what each call needs, while PyTorch runs it."""
        outer, self.survey = self.survey, Survey()
        self._calls.clear()
        try:
            yield self.survey
        finally:
            self.survey = outer

    def fetch(self, survey: Survey) -> list[Decision]:
        """Get kernels for what was surveyed, and say what became of each layer."""
        requests = [request for request in survey.requests.values() if self._is_wanted(request)]
        if requests and self.can_tune:
            private.without_interception(self.sources[-1].fetch, requests)
            self._routes.clear()
        needs = sorted((each for each in survey.layers if isinstance(each, Need)), key=lambda need: need.size)
        decided = {need[:3]: self._decide(need, survey) for need in needs}
        return list(
            dict.fromkeys(decided[each[:3]] if isinstance(each, Need) else each for each in survey.layers)
        )

    def _is_wanted(self, request: Request) -> bool:
        route = self.route(request.key, request.device)
        given = [
            choice for choice in route.choices if all(choice is not own for own in self.sources[-1].choices)
        ]
        is_served = any(
            all(map(choice.covers, request.sizes if request.is_exact else [None])) for choice in given
        )
        return not is_served and route.absence != Absence(TF32)

    def _decide(self, need: Need, survey: Survey) -> Decision:
        route, request = self.route(need.key, need.device), survey.requests[need.key, need.device]
        # A static graph gains nothing from a kernel for other sizes.
        if choice := route.choice_at(need.size) or (None if request.is_exact else route.choice_at(None)):
            return decision_for(need.layer, choice, need.key.is_required)
        miss = route.pick(need.size)
        assert isinstance(miss, Miss)
        return Decision(need.layer, miss.workload, False, miss.reason)


def decision_for(layer: str, choice: Choice, is_required: bool = False) -> Decision:
    is_swapped = is_required or bool(choice.spans)
    return Decision(layer, choice.kernel.workload, is_swapped, choice.reason or QUANTISED, choice.speedup)


def _tf32_settings() -> tuple[str, str]:
    return torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined]


def _is_counted() -> bool:
    """A compiler runs a layer on fake tensors several times, and records it in a graph only once."""
    return not private.is_compiler_at_work() or get_proxy_mode() is not None
