"""Builds, checks, times and searches kernels. Knows no SQL or HTTP."""
