"""Tensor-core templates. Planning needs no TVM; only `emit` and `build` import it."""
