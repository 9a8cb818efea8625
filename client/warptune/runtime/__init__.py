"""Loads bundles and calls their kernels. Needs apache-tvm-ffi and, for a GPU, its driver; never TVM."""
