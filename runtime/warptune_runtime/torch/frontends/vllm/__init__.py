"""The vLLM plug-in. All that depends on vLLM's internals is in this folder."""

from warptune_runtime.torch.frontends.vllm.kernels import coverage

__all__ = ["coverage"]
