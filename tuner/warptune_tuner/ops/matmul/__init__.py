"""`matmul`: one product with an epilogue."""
