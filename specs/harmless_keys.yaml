# The keys of a config.json that do not change the logits of text, and so may go unread in any family.

# Shell patterns for a dotted path, at the top level or under `text_config`. Each covers the keys under it.
any_value:
  # Bookkeeping
  - model_type
  - architectures
  - auto_map
  - _name_or_path
  - name_or_path
  - _commit_hash
  - _from_model_config
  - transformers_version
  - transformers.js_config
  - transformers_weights
  - unsloth_*
  - tokenizer_class
  - finetuning_task
  - task_specific_params
  - custom_pipelines

  # How transformers runs a model, and what it returns
  - dtype
  - torch_dtype
  - use_bfloat16
  - use_cache
  - cache_implementation
  - attn_implementation
  - _attn_implementation*
  - _flash_attn_2_enabled
  - pretraining_tp
  - base_model_?p_plan
  - chunk_size_feed_forward
  - torchscript
  - return_dict
  - return_dict_in_generate
  - output_attentions
  - output_hidden_states
  - output_router_logits
  - output_scores
  - num_logits_to_keep
  - keys_to_ignore_at_inference
  - is_decoder

  # Training
  - "*dropout*"
  - "*_pdrop"
  - initializer_*
  - init_std
  - rescale_prenorm_residual
  - gradient_checkpointing
  - "*_loss_coef"
  - aux_loss_alpha
  - seq_aux
  - router_jitter_noise
  - tf_legacy_loss

  # Tokens
  - "*_token_id"
  - "*_token_ids"
  - "*_token_index"

  # Defaults for generation, which `Sampling` replaces
  - max_length
  - min_length
  - do_sample
  - temperature
  - top_p
  - typical_p
  - "*repetition_penalty"
  - length_penalty
  - diversity_penalty
  - exponential_decay_length_penalty
  - early_stopping
  - num_beams
  - num_beam_groups
  - num_return_sequences
  - "*no_repeat_ngram_size"
  - "*suppress_tokens"
  - bad_words_ids
  - remove_invalid_values

  # Other heads: classifiers, and multi-token prediction
  - id2label
  - label2id
  - num_labels
  - _num_labels
  - problem_type
  - summary_*
  - num_nextn_predict_layers
  - mtp_*

  # Images and sound
  - vision_*
  - audio_*
  - image_*
  - video_*
  - mm_*
  - multimodal_projector_bias
  - projector_hidden_act
  - spatial_merge_size

# Keys, at any depth, that are harmless at one value, or as a list of nothing else.
one_value:
  rope_type: default
  type: default
  partial_rotary_factor: 1
  layer_types: full_attention
  is_causal: true
  use_mrope: false
  is_encoder_decoder: false
  add_cross_attention: false
  tie_encoder_decoder: false
  # The default for generation. Any other value may count a router's experts.
  top_k: 50
