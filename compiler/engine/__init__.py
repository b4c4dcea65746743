"""Continuous batching over token ids: scheduling, prefix caching, running steps and sampling. It knows no text."""
