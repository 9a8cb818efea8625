"""The layers of a transformers model, from its config alone."""

import json
import re
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from warptune.errors import InputFileError
from warptune.inputs.listing import Listing
from warptune.inputs.serving import ALONE, Serving
from warptune_runtime.errors import CheckpointError, MissingExtraError

try:
    import huggingface_hub
    import torch
    import transformers
    from huggingface_hub.errors import EntryNotFoundError
    from transformers.models.auto import modeling_auto
except ImportError as missing:
    raise MissingExtraError("Reading a model's config", missing.name or "transformers") from missing

from warptune.inputs.transformers import vllm
from warptune.inputs.transformers.layers import layers
from warptune_runtime.torch.weights.checkpoints import config as checkpoint
from warptune_runtime.torch.weights.checkpoints.config import stated_dtype as stated_dtype
from warptune_runtime.torch.weights.checkpoints.scheme import Scheme
from warptune_schemas.dtypes import canonical_dtype


def download_config(name: str) -> Path:
    """Also downloads the file in which the model's quantiser keeps its settings, if there is one."""
    try:
        path = Path(huggingface_hub.hf_hub_download(name, "config.json"))
    except Exception as error:  # Its own errors, and those of its HTTP client.
        raise InputFileError(
            f"no such file, and the model hub gives no such config: {one_line(error)}"
        ) from None
    for file in () if b'"quantization_config"' in path.read_bytes() else checkpoint.OWN_FILES:
        try:
            huggingface_hub.hf_hub_download(name, file)
        except EntryNotFoundError:
            continue
        except Exception as error:
            warnings.warn(
                f"{name} may be quantised, but the hub gave no answer for {file}: {one_line(error)}",
                stacklevel=2,
            )
        break
    return path


def with_settings_beside(fields: dict[str, Any], path: Path) -> dict[str, Any]:
    """Adds the settings that a quantiser keeps in a file of its own, beside the config at `path`."""
    if path.name != "config.json":
        return fields
    with _as_input_error():
        return checkpoint.with_settings_beside(
            fields, lambda name: file if (file := path.with_name(name)).is_file() else None
        )


def config_workloads(
    fields: dict[str, Any], dtype: str | None, serving: Serving = ALONE, *, widen_activations: bool = False
) -> Listing:
    notices: list[str] = []
    model, own = build_model(fields, notices), stated_dtype(fields)
    with _as_input_error():
        scheme = checkpoint.scheme_of(fields)
    if serving.engine and dtype and canonical_dtype(dtype) not in ("float16", "bfloat16"):
        raise InputFileError(f"with --engine, --dtype is float16 or bfloat16, not {dtype:.40}")
    if serving.engine and own not in ("float16", "bfloat16"):
        own = vllm.DEFAULT_DTYPE
    if scheme:
        own = _quantised_dtype(scheme, own, dtype, notices)
        notices += _remarks_on(scheme)
    elif not (own or dtype):
        notices.append("the config names no dtype, so its layers are float32; --dtype gives another")
    found = layers(model, own or "float32", dtype, scheme, serving, widen_activations, notices)
    listing = Listing.of_model(found, notices)
    return vllm.served_by_plugin(listing) if serving.engine else listing


@contextmanager
def _as_input_error() -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise InputFileError(str(error)) from None


def _quantised_dtype(scheme: Scheme, own: str | None, given: str | None, notices: list[str]) -> str:
    """Returns the dtype in which the checkpoint would be loaded."""
    chosen = str(checkpoint.activations_dtype(None, own, scheme)).removeprefix("torch.")
    if chosen != own and not given:
        notices.append(
            f"the config names no dtype of 16 bits, so its activations are {chosen}; --dtype gives another"
        )
    return chosen


def _remarks_on(scheme: Scheme) -> list[str]:
    widened = [f"{scheme.always_widened} stay in 16 bits"] if scheme.always_widened else []
    return [*widened, *(f"from_pretrained would refuse it: {cause}" for cause in scheme.refusals[:1])]


def build_model(
    fields: dict[str, Any], notices: list[str], attention: str | None = "eager"
) -> transformers.PreTrainedModel:
    """Builds the model on the meta device. Code that a config points to is never run.

    With `attention=None`, transformers chooses the implementation, as it does when it loads the model.
    """
    kind = fields.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise InputFileError(
            f"transformers {transformers.__version__} has no model_type {kind!r:.40}; "
            "upgrade it, or build the model and pass it to warptune.workloads"
        )
    with _as_input_error():
        checkpoint.check_depth(fields)
    try:
        # Quantised layers would need their own libraries.
        plain = checkpoint.without_settings(fields)
        with tempfile.TemporaryDirectory() as folder:
            # Only the loader of files undoes all that saving does, such as its spelling of infinity.
            Path(folder, "config.json").write_text(json.dumps(plain))
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        model_class = _model_class(config, notices)
        if model_class.config_class is type(text := config.get_text_config()):
            config = text
        config._attn_implementation = attention
        with torch.device("meta"):
            return model_class(config)
    except Exception as error:  # A model's constructor may raise anything for a field that it dislikes.
        raise InputFileError(f"transformers cannot build this model: {one_line(error)}") from None


def _model_class(
    config: transformers.PreTrainedConfig, notices: list[str]
) -> type[transformers.PreTrainedModel]:
    for name in config.architectures or ():
        if own := name if hasattr(transformers, name) else _respelt(name, config.model_type):
            return cast(type[transformers.PreTrainedModel], getattr(transformers, own))
    kind, masked = type(config), transformers.MODEL_FOR_MASKED_LM_MAPPING
    with_heads = transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    mapping: Any = next(
        (each for each in with_heads if kind in each and kind not in masked), transformers.MODEL_MAPPING
    )
    found: type[transformers.PreTrainedModel] = mapping[kind]
    notices.append(f"the config names no known architecture, so it is read as {found.__name__}")
    return found


def _respelt(name: str, model_type: str) -> str | None:
    """Returns this model type's class for the task that `name` ends in, such as ForCausalLM."""
    if not (task := re.search(r"For[A-Z]\w+$|LMHeadModel$", name)):
        return None
    tables = (table for title, table in vars(modeling_auto).items() if title.endswith("_MAPPING_NAMES"))
    classes = (table.get(model_type) for table in tables)
    return next((each for each in classes if isinstance(each, str) and each.endswith(task[0])), None)


def one_line(error: Exception) -> str:
    return f"{' '.join(str(error).split()) or type(error).__name__:.300}"
