"""One file with a set of kernels, and the sizes at which each wins."""
