match: {model_type: llama}
extends: decoder

defaults:
  max_position_embeddings: 2048
  mlp_bias: false

# SmolLM carries this over from its training code.
harmless: [is_llama_config]

ops:
  mlp: {bias: $mlp_bias}

checkpoint: llama
