"""The architectures, and a model's weights as flat arrays."""
