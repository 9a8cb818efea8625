"""AutoRound's own method, which packs integers as GPTQ or AWQ does."""

import re

from warptune_runtime.torch.weights.checkpoints.formats import Format
from warptune_runtime.torch.weights.checkpoints.makers import gptqmodel
from warptune_runtime.torch.weights.checkpoints.makers.awq import awq_format
from warptune_runtime.torch.weights.checkpoints.makers.gptq import Gptq
from warptune_runtime.torch.weights.checkpoints.scheme import Scheme, rules_of
from warptune_runtime.torch.weights.checkpoints.settings import Settings

_FIRST_GPTQ = ("auto_round:auto_gptq", "auto_round:gptq")
_SECOND_GPTQ = ("auto_round", "auto_round:gptqmodel")
_AWQ = ("auto_round:auto_awq", "auto_round:awq")
_PATH = re.compile(r"\w+(\.\w+)*")


def parse(settings: Settings) -> Scheme:
    formats: dict[str, Format | None] = {}
    for name, changes in settings.mapping("extra_config").items():
        is_plain = settings.part(changes).get(0, "bits") >= 16
        pattern = name if _PATH.fullmatch(name) else f"re:.*(?:{name})"
        formats[pattern] = None if is_plain else gptqmodel.changed(settings, changes, _format)
    gptqmodel.ignore_calibration(settings)
    return Scheme(
        _format(settings),
        rules_of(formats),
        chosen=[gptqmodel.block_names(settings), settings.names("modules_in_block_to_quantize")],
        has_head=any(name.endswith("lm_head") for name in formats),
    )


def _format(settings: Settings) -> Format:
    # Early releases name the packing in `backend`.
    is_early = "packing_format" not in settings.values and settings.get("auto", "backend") != "auto"
    packing = settings.choice("backend" if is_early else "packing_format", *_FIRST_GPTQ, *_SECOND_GPTQ, *_AWQ)
    gptqmodel.check_weight_only_integers(settings)
    is_symmetric = settings.get(True, "sym")
    if packing in _AWQ:
        return awq_format(settings, is_symmetric)
    return Gptq(
        weight_dtype=f"{'int' if is_symmetric else 'uint'}{settings.bits('bits')}",
        group_size=settings.group_size("group_size"),
        is_first_format=packing in _FIRST_GPTQ,
    )
