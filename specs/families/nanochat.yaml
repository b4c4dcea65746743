match: {model_type: nanochat}
extends: decoder

defaults:
  vocab_size: 50304
  hidden_size: 768
  intermediate_size: 8192
  num_hidden_layers: 12
  num_attention_heads: 6
  max_position_embeddings: 2048
  hidden_act: relu2
  final_logit_softcapping: 15

let:
  rope_reverse: true

ops:
  attention_norm: {weight: false}
  attention:
    # The norm follows the rotation. Having no weight, it may as well come first, unless the rope has a magnitude.
    op: $('norm_after_rope_attention' if rope_type in ['yarn', 'longrope'] else 'attention')
    qk_norm: {eps: $rms_norm_eps, weight: false}
  mlp: {activation: $activation}
  logit_cap: {op: soft_cap, at: $final_logit_softcapping}

input: [{op: embedding}, final_norm]
output: [final_norm, {op: lm_head, tied: $tie_word_embeddings}, $('logit_cap' if final_logit_softcapping else null)]
checkpoint: nanochat
