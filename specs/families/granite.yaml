match: {model_type: granite}
extends: llama

defaults:
  embedding_multiplier: 1
  attention_multiplier: 1
  residual_multiplier: 1
  logits_scaling: 1

ops:
  attention: {scale: $attention_multiplier}
  damping: {op: scale, by: $residual_multiplier}

layer_types:
  dense: [residual: [attention_norm, attention, damping], residual: [mlp_norm, mlp, damping]]

input: [{op: embedding}, {op: scale, by: $embedding_multiplier}]
output: [final_norm, {op: lm_head, tied: $tie_word_embeddings}, {op: scale, by: $(1 / logits_scaling)}]
