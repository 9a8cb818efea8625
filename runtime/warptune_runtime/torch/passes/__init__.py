"""Rewrites of Dynamo's graph, and of how Inductor compiles it.

A pass over the graph runs before PyTorch looks in its caches, so its result is part of their keys.
Whatever the graph does not show is covered by `code_version`, which is in every kernel's name.
"""
