"""Serves requests: page accounting, prefix reuse, scheduling, sampling and text."""
