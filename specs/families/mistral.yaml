# Also the text part of Mistral 3.
match: {model_type: [mistral, mistral3]}
extends: decoder

defaults:
  num_key_value_heads: 8
  max_position_embeddings: 131072
  sliding_window: 4096
  outer_config: null

harmless:
  - $('sliding_window' if sliding_window and layer_types and 'sliding_attention' not in layer_types else null)
  - $('text_config.tie_word_embeddings' if mistral3_decides_tying else null)

let:
  attention_bias: false
  windowed: $(sliding_window is not null and (not layer_types or listed_as_sliding))
  in_mistral3: $(outer_config.model_type == 'mistral3')
  mistral3_decides_tying: $(in_mistral3 and outer_config.tie_word_embeddings is not null)

output:
  - final_norm
  - {op: lm_head, tied: $(outer_config.tie_word_embeddings if mistral3_decides_tying else tie_word_embeddings)}
checkpoint: $('mistral3' if in_mistral3 else 'llama')
