"""The settings that GPTQModel writes for each of its methods: GPTQ, AWQ and FP8."""

from collections.abc import Callable

from warptune_runtime.torch.weights.checkpoints.formats import Format
from warptune_runtime.torch.weights.checkpoints.scheme import Patterns, Scheme
from warptune_runtime.torch.weights.checkpoints.settings import Settings

_OF_CALIBRATION = (
    "act_group_aware", "batch_size", "cache_block_outputs", "damp_auto_increment", "damp_percent", "hyb_act",
    "model_file_base_name", "model_name_or_path", "model_seqlen", "module_name_preceding_first_block", "mse",
    "pad_token_id", "tokenizer", "true_sequential", "offload_to_disk", "offload_to_disk_path", "pack_impl",
    "fallback", "failsafe", "hessian", "gptaq", "device",
    # AutoRound adds its own, whichever method it exports to.
    "amp", "enable_minmax_tuning", "enable_norm_bias_tuning", "enable_quanted_input", "enable_alg_ext",
    "gradient_accumulate_steps", "iters", "low_gpu_mem_usage", "lr", "minmax_lr", "n_samples", "nsamples",
    "quant_block_list", "scale_dtype", "seqlen", "to_quant_block_names", "train_bs", "use_quant_input",
)  # fmt: skip
_OF_KERNELS = (
    "backend", "disable_exllama", "do_fuse", "exllama_config", "fuse_max_seq_len", "max_input_length",
    "modules_to_fuse", "use_cuda_fp16", "use_exllama",
)  # fmt: skip
_TOWERS = r"re:(.*\.)?(visual|vision_\w+|audio_tower|multi_modal_projector)\."
"""These makers quantise only the language model, and their configs do not say so."""


def scheme_with_rules(settings: Settings, format_of: Callable[[Settings], Format]) -> Scheme:
    """Each rule in `dynamic` changes the settings of the layers that it matches, or leaves them out."""
    scheme = Scheme(format_of(settings), has_head=settings.get(False, "lm_head"))
    scheme.chosen = [block_names(settings), settings.names("modules_in_block_to_quantize")]
    scheme.left_out = [] if scheme.chosen[0] else [_TOWERS]
    ignore_calibration(settings)
    for pattern, changes in settings.mapping("dynamic").items():
        expression = "re:" + pattern.removeprefix("-:").removeprefix("+:")
        if pattern.startswith("-:"):
            scheme.left_out.append(expression)
        else:
            scheme.rules.append((Patterns([expression]), changed(settings, changes, format_of)))
    return scheme


def changed(settings: Settings, changes: object, format_of: Callable[[Settings], Format]) -> Format:
    rule = settings.part({**settings.values, **settings.part(changes).values})
    found = format_of(rule)
    rule.ignore(*settings.values)
    ignore_calibration(rule)
    rule.refuse_the_rest()
    return found


def block_names(settings: Settings) -> list[str]:
    return [name.strip() for names in settings.names("block_name_to_quantize") for name in names.split(",")]


def ignore_calibration(settings: Settings) -> None:
    settings.ignore(*_OF_CALIBRATION, *_OF_KERNELS)


def check_weight_only_integers(settings: Settings) -> None:
    """Reads the settings that AutoRound adds to every integer method."""
    settings.choice("data_type", "int", "int_sym", "int_asym")
    if (bits := settings.get(16, "act_bits")) < 16:
        settings.refuse(f"act_bits {bits}", "16")
    settings.ignore("act_data_type", "act_dynamic", "act_group_size", "act_sym")
