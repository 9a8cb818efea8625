"""The kinds of layer that kernels compute. Each owns its key, its workload, its operands and its fallback."""
