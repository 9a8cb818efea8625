"""The ways in which a model's products reach a kernel table: eagerly, and through `torch.compile`."""
