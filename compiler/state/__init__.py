"""The KV cache on the device: its groups, its arrays, and the batch that addresses them."""
