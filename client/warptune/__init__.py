"""Tuned tensor-core kernels."""
