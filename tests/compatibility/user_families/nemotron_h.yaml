# Without its Mamba layers: one op a layer, no positions, ungated experts, sigmoid routing that is not renormalised.
match: {model_type: nemotron_h}
version: 1
hidden: $hidden_size
vocab: $vocab_size
context: $max_position_embeddings

ops:
  norm: {op: rms_norm, eps: $layer_norm_epsilon}
  attention: {op: attention, heads: $num_attention_heads, kv_heads: $num_key_value_heads, head_dim: $head_dim}
  mlp: {op: mlp, width: $intermediate_size, activation: $mlp_hidden_act}
  shared: {like: mlp, width: $moe_shared_expert_intermediate_size}
  experts:
    op: moe
    experts: $n_routed_experts
    width: $moe_intermediate_size
    activation: $mlp_hidden_act
    router:
      top_k: $num_experts_per_tok
      score: sigmoid
      selection_bias: true
      renormalize: $norm_topk_prob
      groups: {count: $n_group, keep: $topk_group}
      scale: $routed_scaling_factor

layer_types:
  full_attention: [residual: [norm, attention]]
  mlp: [residual: [norm, mlp]]
  moe: [residual: [norm, sum: [experts, shared]]]

input: [{op: embedding}]
layers: $layers_block_type
output: [norm, {op: lm_head}]

checkpoint:
  tensors:
    input.embedding: backbone.embeddings
    layers.{layer}.norm: backbone.layers.{layer}.norm
    layers.{layer}.attention.q: backbone.layers.{layer}.mixer.q_proj
    layers.{layer}.attention.k: backbone.layers.{layer}.mixer.k_proj
    layers.{layer}.attention.v: backbone.layers.{layer}.mixer.v_proj
    layers.{layer}.attention.out: backbone.layers.{layer}.mixer.o_proj
    layers.{layer}.mlp.up: backbone.layers.{layer}.mixer.up_proj
    layers.{layer}.mlp.down: backbone.layers.{layer}.mixer.down_proj
    layers.{layer}.shared.up: backbone.layers.{layer}.mixer.shared_experts.up_proj
    layers.{layer}.shared.down: backbone.layers.{layer}.mixer.shared_experts.down_proj
    layers.{layer}.experts.up: backbone.layers.{layer}.mixer.experts.{expert}.up_proj
    layers.{layer}.experts.down: backbone.layers.{layer}.mixer.experts.{expert}.down_proj
    layers.{layer}.experts.router: backbone.layers.{layer}.mixer.gate
    layers.{layer}.experts.router.selection_bias: backbone.layers.{layer}.mixer.gate.e_score_correction_bias
    output.norm: backbone.norm_f
    output.lm_head: lm_head
