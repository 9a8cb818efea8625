"""The `cpu` target. Planning needs no TVM; only `program` and `build` import it."""
