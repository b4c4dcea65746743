"""`specjit verify`: finds the first spec path that departs from transformers."""
