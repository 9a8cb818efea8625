"""TIRx kernels, composed from a tile scheduler, operand loaders, a main loop and an epilogue.

The parts are ordinary Python that appends statements to TVM's IR builder. So a Python `for` unrolls,
a Python `if` specialises, and `ir.loop` and `ir.when` are what runs on the device.
"""
