"""Test inputs, and the results that a kernel must give for them, in NumPy."""
