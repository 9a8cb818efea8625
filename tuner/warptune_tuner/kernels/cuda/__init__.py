"""GPU kernels, composed of a tile scheduler, operand loaders, a multiply, a main loop and an epilogue."""
