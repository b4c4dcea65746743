match: {model_type: [deepseek_v2, deepseek_v3, deepseek_v32]}
refusal: >-
  it uses multi-head latent attention (MLA), which caches a compressed latent in place of keys and values,
  and which no op expresses; choose a model with ordinary attention
