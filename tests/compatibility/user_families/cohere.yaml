# Adjacent rotary pairs, layer norm without a bias, one norm for parallel branches, a logit multiplier.
match: {model_type: cohere}
extends: llama

ops:
  attention_norm: {op: layer_norm, eps: $layer_norm_eps}
  attention: {rope: {theta: $theta, pairs: adjacent}}

layer_types:
  dense: [residual: [attention_norm, sum: [attention, mlp]]]

output: [final_norm, {op: lm_head, tied: $tie_word_embeddings}, {op: scale, by: $logit_scale}]
