"""The entry point that vLLM calls in each of its processes. It imports nothing unless it is asked for."""

import importlib
import os


def register_with_vllm() -> None:
    if os.environ.get("WARPTUNE_PACK") or os.environ.get("WARPTUNE_RECORD"):
        importlib.import_module("warptune_runtime.torch.frontends.vllm.hooks").install()
