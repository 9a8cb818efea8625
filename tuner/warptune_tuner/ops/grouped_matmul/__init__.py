"""`grouped_matmul`: one product whose rows choose their weights."""
