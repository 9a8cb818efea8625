"""Quantised weights: the layers that hold them, and the readers of checkpoints and of torchao."""
