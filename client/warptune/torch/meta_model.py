"""Finds the kernels that a transformers model needs from its config, by running it on the meta device."""

import inspect
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

import torch
import transformers
from torch import fx, nn
from torch.overrides import TorchFunctionMode
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.modeling_utils import local_torch_dtype

from warptune.errors import InputFileError
from warptune.inputs.files import config_path
from warptune.inputs.transformers import (
    build_model,
    config_workloads,
    one_line,
    stated_dtype,
    with_settings_beside,
)
from warptune.torch.backend_fusions import BackendFusions
from warptune.torch.examples import Example
from warptune.torch.optimizer import equip, token_ids
from warptune.torch.tuner import TunerSource
from warptune_runtime.torch import private
from warptune_runtime.torch.dispatch.report import Decision
from warptune_runtime.torch.dispatch.source import Request
from warptune_runtime.torch.dispatch.survey import Need, Survey
from warptune_runtime.torch.dispatch.table import KernelTable
from warptune_runtime.torch.frontends import eager
from warptune_runtime.torch.ops.attention import AttentionKey
from warptune_runtime.torch.passes.layers import unmark
from warptune_runtime.torch.passes.match import Resolver
from warptune_runtime.torch.passes.pipeline import survey_layers
from warptune_runtime.torch.weights.checkpoints.config import activations_dtype, scheme_of
from warptune_runtime.torch.weights.checkpoints.loader import FIRST_WITH_FP8, check_loadable
from warptune_runtime.torch.weights.experts import QuantisedExperts
from warptune_runtime.torch.weights.linear import QuantisedLayer, QuantisedLinear
from warptune_schemas.arguments import DYNAMIC
from warptune_schemas.dtypes import canonical_dtype
from warptune_schemas.errors import WarptuneError
from warptune_schemas.workload import Workload

_SIZES = (1, 16)
_USUAL_SIDE = 224
_SAMPLES = 16_000
_SHAPE_ALONE = "warptune_shape_alone"
_NOTHING_FUSED = (
    "nothing was fused: the model has no form that fuses, or its kernels have no times to compare, "
    "in which case --min-speedup 0 takes every fusion"
)
_READS = {getattr(torch.Tensor, name) for name in ("item", "tolist", "__bool__", "__int__", "__index__")}


def _meta_layer(workload: Workload, dtype: torch.dtype) -> QuantisedLayer:
    """A quantised layer with this workload, and no values."""
    fields = workload.model_dump(mode="json", exclude={"m"})
    operands = {
        each.name: torch.empty(each.shape, dtype=getattr(torch, each.dtype), device="meta")
        for each in workload.inputs
        if DYNAMIC not in each.shape
    }
    return (QuantisedExperts if workload.routed else QuantisedLinear).of_operands(fields, operands, dtype)


def _shape_alone(_: Any, hidden_states: Any, *routing: Any, **named: Any) -> Any:
    return torch.empty_like(hidden_states)


ALL_EXPERTS_FUNCTIONS.register(_SHAPE_ALONE, _shape_alone)


class _ZeroValues(TorchFunctionMode):
    """Models read values to choose a mask and to check inputs, which leaves their layers as they are."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _READS and args[0].is_meta:
            return func(torch.zeros_like(args[0], device="cpu"))
        if func is torch.Tensor.__contains__ and args[0].is_meta:
            return False
        return func(*args, **(kwargs or {}))


def tune_config(
    source: str, dtype: str | None, architecture: str | None, sizes: Sequence[int] | None, tuner: TunerSource,
    say: Callable[[str], None], fuse: bool = False, cache_length: int | None = None,
) -> list[Decision]:  # fmt: skip
    """Have the tuner fetch the model's kernels: those for eager, and the backend's joined ones.

    `fuse` adds the backend's fusions at these sizes, and `cache_length` those for a static cache.
    """
    notices: list[str] = []
    table, sizes = KernelTable([tuner], batch_invariant=tuner.options.batch_invariant), sizes or _SIZES
    try:
        fields = _read(Path(source), architecture)
        chosen = _dtype(fields, dtype, notices)
        model = _build(fields, chosen, tuner.target.job.arch if tuner.target else None, notices)
        examples = [Example((), _example(model, size, chosen)) for size in sizes]
        eager.install(model, table, lambda _: False)
        with table.surveying():
            _try(model, examples[0].kwargs)
            steps = [_decode_step(model, size, cache_length) for size in sizes] if cache_length else []
    except ValueError as error:
        raise InputFileError(f"{source}: {error}") from None
    # Dynamo cannot trace a cache's first, empty tensor on the meta device, and no layer depends on the cache.
    for part in model.modules():
        if isinstance(part, transformers.PreTrainedModel):
            part.config.use_cache = False
    compiled = _survey_backend(model, examples, table, notices)
    for notice in notices:
        say(f"note: {notice}")
    fusions = BackendFusions(tuner)
    if fuse and (cause := _trace(model, [*examples, *steps], table, fusions.tune)):
        raise InputFileError(f"{source}: --fuse has to trace the model, and cannot: {cause}")
    if fuse and not fusions.decisions:
        say(f"note: {_NOTHING_FUSED}")
    with _ZeroValues():
        decisions = equip(model, examples, table, compiled)
    for choice in fusions.choices:
        tuner.add(choice)
    return [*decisions, *fusions.decisions]


def _trace(
    model: nn.Module, examples: Sequence[Example], table: KernelTable, visit: Callable[[fx.Graph], None]
) -> str | None:
    """Call `visit` with each graph that the backend would get. Returns why that failed, if it did."""
    eager.remove_patches(model)

    def backend(module: fx.GraphModule, _: object) -> Callable[..., Any]:
        unmark(module.graph)
        visit(module.graph)
        return module.forward

    compiled = torch.compile(model, backend=backend, dynamic=False)
    try:
        # Dynamo's limit also counts the graphs of an earlier trace of the model.
        with table.surveying(), private.tracing_with_all_guards(2 * len(examples) + 8):
            for example in examples:
                example(compiled)
    except Exception as error:  # A model may raise anything for a value that it cannot read.
        # Dynamo wraps what the tuner raises, such as a server's refusal.
        if isinstance(own := getattr(error, "inner_exception", None), WarptuneError):
            raise own from None
        return one_line(error)
    return None


def _survey_backend(
    model: nn.Module, examples: Sequence[Example], table: KernelTable, notices: list[str]
) -> Survey:
    """What the backend would ask for at the examples' sizes, as ranges. Its layers are the attention's."""
    total = Survey()
    attention: list[Need] = []

    def visit(graph: fx.Graph) -> None:
        survey = survey_layers(graph, Resolver(table), is_exact=False)[1]
        attention.extend(survey.drop(AttentionKey))
        total.include(survey)

    if cause := _trace(model, examples, table, visit):
        notices.append(
            f"the pack may lack attention and joined layers, as the model cannot be traced: {cause}"
        )
    has_tokens = any(name.endswith("input_ids") for name in examples[0].kwargs)
    for layer, key, device, size in attention:
        for wanted in _attention_in_use(cast(AttentionKey, key), model, has_tokens):
            request = total.requests.setdefault((wanted, device), Request(wanted, device, set()))
            request.sizes.update([] if has_tokens else [size])
            total.layers[Need(layer, wanted, device, 1 if has_tokens else size)] = None
    return total


def _attention_in_use(key: AttentionKey, model: Any, has_tokens: bool) -> list[AttentionKey]:
    """The kernels that real calls will need, from that of an example's call.

    An example shows neither whether batches are padded, nor how many tokens they have.
    """

    def changed(**fields: object) -> AttentionKey:
        return AttentionKey(key.workload.model_copy(update=fields))

    # Tracing may show a mask that no input gives, which the backend drops or turns into `is_causal`.
    bare = None if key.workload.mask == "bool" else key.workload.mask
    if not has_tokens:
        return [changed(mask=bare)]
    stated = {bool(part.is_causal) for part in model.modules() if hasattr(part, "is_causal")}
    causal = {False} if bare else (stated or {False}) | ({True} if key.workload.causal else set())
    forms = [changed(mask=bare, causal=each) for each in sorted(causal)]
    forms.append(changed(mask=bare or "bool", causal=False))
    wanted = [each.with_ranges(["batch", "queries", "keys"]) for each in forms]
    if getattr(model, "can_generate", bool)():
        wanted += [
            changed(mask=each, causal=False, queries=1).for_any_length() for each in (bare, bare or "bool")
        ]
    return wanted


def _read(source: Path, architecture: str | None) -> dict[str, Any]:
    try:
        fields = json.loads((path := config_path(source)).read_bytes())
    except OSError as error:
        raise InputFileError(error.strerror) from None
    except (json.JSONDecodeError, UnicodeError):
        fields = None
    if not isinstance(fields, dict) or "model_type" not in fields:
        raise InputFileError("--pack takes a transformers model: its folder, its name or its config.json")
    fields = with_settings_beside(fields, path)
    if architecture is None:
        return fields
    if not hasattr(getattr(transformers, architecture, None), "config_class"):
        raise InputFileError(f"--architecture takes a model's class, and transformers has no {architecture}")
    return fields | {"architectures": [architecture]}


def _dtype(fields: dict[str, Any], given: str | None, notices: list[str]) -> Any:
    if given and (given := canonical_dtype(given)) not in ("float16", "bfloat16"):
        raise InputFileError(f"with --pack, --dtype is float16 or bfloat16, not {given}")
    chosen = activations_dtype(given, stated_dtype(fields), scheme_of(fields))
    if given is None and stated_dtype(fields) not in ("float16", "bfloat16"):
        own, other = ("float16", "bfloat16")[:: 1 if chosen == torch.float16 else -1]
        notices.append(f"the pack is for the model in {own}; --dtype {other} adds the other")
    return chosen


def _build(fields: dict[str, Any], dtype: torch.dtype, arch: str | None, notices: list[str]) -> Any:
    """Each tensor has the dtype that transformers' loader would give it."""
    with local_torch_dtype(dtype):
        model = build_model(fields, notices, attention=None).train(False)
    kept = model._get_dtype_plan(dtype)
    for name, tensor in model.state_dict(keep_vars=True).items():
        if any(re.search(pattern.replace("*", ".*"), name) for pattern in kept):
            tensor.data = tensor.data.float()
    if scheme := scheme_of(fields):
        check_loadable(scheme, widen_activations=True)
        if scheme.activations:
            notices.append(
                f"{scheme.activations} stay in 16 bits; load the model with widen_activations=True"
            )
        if lacks_fp8 := scheme.multiplies_in_fp8 and _lacks_fp8(arch):
            notices.append(f"{arch} cannot multiply in fp8, so activations stay in 16 bits")
        _quantise(model, fields, dtype, bool(scheme.activations) or lacks_fp8)
    for part in model.modules():
        if private.is_experts(type(part)):
            part.config._experts_implementation = _SHAPE_ALONE
    return model


def _lacks_fp8(arch: str | None) -> bool:
    number = re.match(r"sm_(\d+)", arch or "")
    return number is not None and divmod(int(number[1]), 10) < FIRST_WITH_FP8


def _try(model: Any, inputs: dict[str, Any]) -> None:
    try:
        with torch.no_grad(), _ZeroValues():
            model(**inputs)
    except Exception as error:  # A model may raise anything for a value that it cannot read.
        raise InputFileError(
            f"it cannot run without weights ({one_line(error)}); load it, and use optimize and save_pack"
        ) from None


def _decode_step(model: Any, sequences: int, cache_length: int) -> Example:
    """One token for each sequence, and a static cache, which running the model once allocates."""
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise InputFileError(
            f"--cache-length needs a decoder that generates, and not a {type(model).__name__}"
        )
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    tokens = torch.ones(sequences, 1, dtype=torch.long, device="meta")
    inputs = {
        "input_ids": tokens,
        name: transformers.StaticCache(model.config, cache_length),
        "use_cache": True,
    }
    _try(model, inputs)
    return Example((), inputs)


def _quantise(model: Any, fields: dict[str, Any], dtype: torch.dtype, widens: bool) -> None:
    parts = dict(model.named_modules())
    for entry in config_workloads(fields, str(dtype).removeprefix("torch."), widen_activations=widens):
        is_quantised = entry.workload.weights or getattr(entry.workload, "quantise_from", None)
        for name in entry.names if is_quantised else ():
            if name not in parts:
                raise InputFileError(f"{name} is quantised, and no expert kernel computes its layer")
            model.set_submodule(name, _meta_layer(entry.workload, dtype))


def _example(model: Any, size: int, dtype: torch.dtype) -> dict[str, Any]:
    """`size` counts tokens, or for a model that takes none, images or sounds."""
    config, main, tokens = model.config, model.main_input_name, token_ids(size, "meta")
    example = {"input_ids": tokens} if main == "input_ids" else {}
    if config.is_encoder_decoder and "decoder_input_ids" in inspect.signature(model.forward).parameters:
        example["decoder_input_ids"] = tokens
    batch = len(tokens) if example else size
    shapes: dict[str, tuple[int, ...]] = {}
    # A model with a token for images runs without them.
    if main == "pixel_values" or (hasattr(config, "vision_config") and not hasattr(config, "image_token_id")):
        vision = getattr(config, "vision_config", config)
        side = getattr(vision, "image_size", None) or _USUAL_SIDE
        shapes["pixel_values"] = (
            getattr(vision, "num_channels", 3),
            *((side, side) if isinstance(side, int) else side),
        )
    if main == "input_features" and hasattr(config, "num_mel_bins"):
        shapes[main] = config.num_mel_bins, 2 * config.max_source_positions
    if main == "input_values":
        shapes[main] = (_SAMPLES,)
    return example | {
        name: torch.empty(batch, *shape, dtype=dtype, device="meta") for name, shape in shapes.items()
    }
