match: {model_type: llama}
extends: decoder
defaults:
  max_position_embeddings: 2048
checkpoint: llama
