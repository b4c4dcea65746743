"""Continuous batching over token ids: scheduling, the prefix cache, running steps and sampling."""
