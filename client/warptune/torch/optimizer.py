"""Swaps tuned kernels into a model, where they are faster."""

import os
import sys
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from warptune.errors import TuningError
from warptune.jobs import checked, model_name
from warptune.torch.examples import Example
from warptune.torch.tuner import TunerSource
from warptune_runtime.torch.dispatch.report import Decision, Report, difference
from warptune_runtime.torch.dispatch.source import Request
from warptune_runtime.torch.dispatch.survey import Need, Survey
from warptune_runtime.torch.dispatch.table import KernelTable
from warptune_runtime.torch.frontends import eager
from warptune_runtime.torch.ops.base import MAX_ROWS
from warptune_runtime.torch.options import Options
from warptune_runtime.torch.weights.checkpoints import load_checkpoint
from warptune_runtime.torch.weights.linear import quantised_layers
from warptune_schemas.job import JobOptions

Model = TypeVar("Model", bound=nn.Module)


def optimize(
    module: Model,
    example_inputs: Any,
    *,
    trials: int | None = None,
    seconds: float | None = None,
    max_rows: int | None = None,
    max_batch: int | None = None,
    max_growth: int | None = None,
    batch_invariant: bool = False,
    min_speedup: float = 1.0,
    allow_tf32: bool | None = None,
    strict: bool = False,
    quiet: bool = False,
    wait: bool = True,
) -> Model:
    """Make the module's layers run tuned kernels where faster, in place, and return it in evaluation mode.

    It serves every number of rows up to `max_rows`, and of images up to `max_batch`: by default 8192 and 32,
    or the example's if that is more. A list holds several examples, whose own sizes get the full search.
    Convolutions also take images of other sizes, with up to `max_growth` times an example's pixels.
    With `batch_invariant`, linear and expert layers give a row the same bits whatever else is in the batch.
    `warptune_report` says what was swapped, and is printed unless `quiet`.
    A call that PyTorch has to run warns once for each reason, or with `strict`, raises.
    float32 layers are swapped only where PyTorch itself may round to tfloat32, or with `allow_tf32`.
    With `wait=False` a server predicts the kernels that it lacks, and tunes them for the next start.
    """
    options = Options.parse(
        trials=trials, seconds=seconds, max_rows=max_rows, max_batch=max_batch, max_growth=max_growth,
        batch_invariant=batch_invariant, min_speedup=min_speedup, allow_tf32=allow_tf32, strict=strict,
        quiet=quiet, wait=wait,
    )  # fmt: skip
    model = eager.plain_module(module)
    name = model_name(source) if (source := getattr(model, "name_or_path", "")) else type(model).__name__
    examples, tuner = Example.all_of(model, example_inputs), TunerSource(options, name=name)
    table = KernelTable([tuner], options.allow_tf32, options.batch_invariant)
    # Parts that are compiled already would compile again for the survey.
    with eager.restored_on_error(model), torch.compiler.set_stance("force_eager"):
        decisions = equip(model.eval(), examples, table)
        table.sources = [tuner.frozen()]
        if tuner.failures:
            eager.install(model, table)  # Its blocks counted on kernels that it did not get.
        worst = max(_difference(model, example, table) for example in examples)
    table.coverage.start(strict=options.strict)
    vars(model)["warptune_report"] = report = Report(tuple(decisions), worst, table.coverage)
    if not options.quiet:
        print(report, file=sys.stderr)
    return module


def equip(
    model: nn.Module, examples: Sequence[Example], table: KernelTable, also: Survey | None = None
) -> list[Decision]:
    """Patch the model, and get a kernel for each layer that the examples reach, and for `also`."""
    eager.install(model, table)
    quantised = quantised_layers(model)
    with table.surveying() as survey:
        for example in examples:
            example(model)
    reached = {each.layer if isinstance(each, Need) else each.name for each in survey.layers}
    for name, layer in quantised.items():
        key, device = layer.key(), layer.prepared.device
        survey.requests.setdefault((key, device), Request(key, device))
        survey.layers |= dict.fromkeys([] if name in reached else [Need(name, key, device, 1)])
    if also:
        survey.include(also)
        survey.layers |= also.layers
    decisions = table.fetch(survey)
    for layer in quantised.values():
        if (absence := table.route(layer.key(), layer.prepared.device).absence) is not None:
            raise TuningError(
                f"there is no kernel for the quantised {layer.key().workload}: {absence.reason}"
            )
    return decisions + _unreached(model, {decision.name for decision in decisions})


def _difference(model: nn.Module, example: Example, table: KernelTable) -> float:
    """During a survey, PyTorch runs every layer that it can."""
    with table.surveying():
        expected = example(model)
    return difference(example(model), expected)


def _unreached(model: nn.Module, reached: set[str]) -> list[Decision]:
    """The layers that did not run. An attention module runs its output projection itself."""
    parts = {name or "model": part for name, part in model.named_modules()}
    inner = {part.out_proj for part in parts.values() if isinstance(part, nn.MultiheadAttention)}
    return [
        Decision(name, None, False, "no example calls it; it has a kernel only if another layer is like it")
        for name, part in parts.items()
        if isinstance(part, eager.LAYERS) and name not in reached and part not in inner
    ]


def from_pretrained(
    folder_or_name: str | os.PathLike[str],
    trials: int | None = None,
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
    sizes: Sequence[int] = (1, 16),
    widen_activations: bool = False,
    **options: Any,
) -> Any:
    """A transformers model for inference, from a plain or a quantised checkpoint.

    It is on the GPU if there is one. `dtype` is by default the checkpoint's, if that has 16 bits.
    The numbers of tokens in `sizes` get the full search. Quantised layers serve any number.
    `widen_activations` keeps in 16 bits the activations that a checkpoint would have quantised.
    `options` are those of `optimize`, and any others go to transformers, such as `revision`.
    Raises `CheckpointError`, before anything is tuned, for a scheme that no kernel takes.
    """
    own = {name: options.pop(name) for name in Options.model_fields if name in options}
    chosen = Options.parse(trials=trials, **own)
    sizes = checked(JobOptions, sizes=sizes or [1]).sizes or ()
    limit = chosen.max_rows or max(MAX_ROWS, *sizes)
    chosen = chosen.model_copy(update={"max_rows": limit})
    model = load_checkpoint(
        folder_or_name, device=device, dtype=dtype, widen_activations=widen_activations, **options
    )
    sizes = sorted({min(size, limit) for size in sizes})
    examples = [{"input_ids": token_ids(size, model.device)} for size in sizes]
    return optimize(model, examples, **chosen.model_dump())


def token_ids(count: int, device: torch.device | str) -> Tensor:
    """Every model has a position for two tokens, whatever its longest sequence."""
    return torch.ones((count, 1) if count % 2 else (count // 2, 2), dtype=torch.long, device=device)
