"""What one rank holds of each matrix under tensor parallelism."""

import re
from collections.abc import Sequence
from dataclasses import replace

from transformers import PreTrainedConfig, PreTrainedModel

from warptune.errors import InputFileError
from warptune.inputs.listing import some_of
from warptune.inputs.serving import Serving
from warptune.inputs.transformers.matrices import Matrix, is_down

_BACK_TO_HIDDEN = re.compile(
    r"\b(o|wo|o_proj|c_proj|proj|fc2|w2|lin2|dense\w*|\w*(out|down)\w*)$", re.IGNORECASE
)
_CHOOSES = re.compile(r"router|\bgate$")


def shard(model: PreTrainedModel, matrices: Sequence[Matrix], serving: Serving, notices: list[str]) -> None:
    """Leave rank 0's part, by the model's own plan. Experts are dealt out whole, or split as MLPs are."""
    config, ranks = model.config.get_text_config(), serving.ranks
    shares = _key_value_shares(config, ranks)
    plan = {name.removesuffix(".weight"): style for name, style in (model.tp_plan or {}).items()}
    if not any("rowwise" in plan.get(_pattern(matrix), "") for matrix in matrices if not matrix.experts):
        plan = _usual_plan(model, [matrix for matrix in matrices if not matrix.experts]) | plan
        notices.append(
            f"transformers has no tensor-parallel plan for the blocks of {type(model).__name__}, so they are "
            "split as in Megatron-LM: layers back to the hidden size along k, the others along n"
        )
    whole: dict[str, None] = {}
    for matrix in matrices:
        pattern = _pattern(matrix)
        style = ("rowwise" if is_down(pattern) else "colwise") if matrix.experts else plan.get(pattern, "")
        if matrix.experts and serving.expert_parallel:
            matrix.experts = replace(matrix.experts, count=-(-matrix.experts.count // ranks))
        elif "colwise" in style:
            matrix.n = -(-matrix.n // (shares if re.search(r"\b[kv]_proj$", pattern) else ranks))
        elif "rowwise" in style:
            matrix.k, matrix.is_summed = -(-matrix.k // ranks), True
        else:
            whole[pattern] = None
    if whole:
        notices.append(f"these stay whole on each rank: {some_of(list(whole))}")


def _pattern(matrix: Matrix) -> str:
    return re.sub(r"\.\d+(?=\.|$)", ".*", matrix.name)


def _key_value_shares(config: PreTrainedConfig, ranks: int) -> int:
    """With more ranks than key-value heads, each rank has a copy of one whole head."""
    heads, shared = (getattr(config, f"num_{kind}_heads", None) for kind in ("attention", "key_value"))
    if isinstance(heads, int) and heads % ranks:
        raise InputFileError(f"{ranks} ranks do not divide its {heads} attention heads")
    if not isinstance(shared, int) or shared < 1:
        return ranks
    if shared % ranks and ranks % shared:
        raise InputFileError(f"{ranks} ranks cannot share its {shared} key-value heads evenly")
    return min(ranks, shared)


def _usual_plan(model: PreTrainedModel, matrices: Sequence[Matrix]) -> dict[str, str]:
    """For a stack of equal blocks. In any other model, a layer's sizes do not tell its role."""
    hidden = getattr(model.config.get_text_config(), "hidden_size", None)
    plan = {_pattern(matrix): _usual_style(_pattern(matrix), matrix, hidden) for matrix in matrices}
    are_equal = len({(_pattern(matrix), matrix.n, matrix.k) for matrix in matrices}) == len(plan)
    if not are_equal or "rowwise" not in plan.values():
        raise InputFileError(f"transformers has no tensor-parallel plan for {type(model).__name__}")
    return plan


def _usual_style(pattern: str, matrix: Matrix, hidden: int | None) -> str:
    if matrix.is_head:
        return "colwise"
    if ".*." not in pattern or not matrix.is_linear or _CHOOSES.search(pattern):
        return ""
    if matrix.n == hidden and (matrix.k != hidden or _BACK_TO_HIDDEN.search(pattern)):
        return "rowwise"
    return "colwise" if matrix.k == hidden else ""
