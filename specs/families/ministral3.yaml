# Also the text part of Mistral 3.
match: {model_type: ministral3}
extends: mistral

defaults:
  vocab_size: 131072
  hidden_size: 4096
  intermediate_size: 14336
  num_hidden_layers: 34
  num_attention_heads: 32
  head_dim: 128
  max_position_embeddings: 262144
  rms_norm_eps: 1e-5
  sliding_window: null

let:
  windowed: $(sliding_window is not null)
  rope_config: $(rope_scaling or rope_parameters or published_rope)
  published_rope: {rope_type: yarn, rope_theta: 1e6, factor: 16, original_max_position_embeddings: 16384,
    beta_fast: 32, beta_slow: 1, mscale: 1, mscale_all_dim: 1, llama_4_scaling_beta: 0.1}

ops:
  attention:
    op: tempered_attention
    head_dim: $(head_dim or hidden_size // num_attention_heads)
    growth: $(rope_config['llama_4_scaling_beta'])
    period: $rope_original
