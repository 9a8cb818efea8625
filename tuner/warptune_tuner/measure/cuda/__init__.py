"""Checks and times kernels on a GPU through the driver alone. Only vendor times need PyTorch."""
