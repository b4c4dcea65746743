match: {model_type: llama}
extends: decoder.yaml

defaults:
  max_position_embeddings: 2048
  mlp_bias: false

ops:
  mlp: {bias: $mlp_bias}

checkpoint: ../schemes/llama.yaml
