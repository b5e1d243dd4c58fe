tokenizer: tokenizer.model
init_from: null
init_partial: false
model:
  vocab_size: 420
  width: 8
  embedding_width: null
  always_project: false
  max_positions: null
  scale_embeddings: false
  tie_embeddings: false
  output_transform: false
  output_activation: null
  output_bias: false
  scale_logits: false
  logit_scale: 1.0
  init: scaled
  init_std: 0.02
  mup:
    base_width: 4
    base_head_width: 4
  encoder: null
  decoder:
    layers: 2
    shared_layers: false
    block: serial
    separate_norms: false
    heads: 2
    kv_heads: 1
    head_width: null
    scale_scores: true
    mlp_width: 12
    activation: silu
    gated: true
    norm: rms
    norm_placement: pre
    norm_epsilon: 1.0e-05
    embedding_norm: false
    bias: false
    attention_bias: null
    qkv_bias: null
    positions: rotary
    position_offset: 0
    rotary_base: 10000.0
    rotary_fraction: 1.0
    rotary_scaling: null
    buckets: 32
    bucket_distance: 128
    token_types: 0
    relative_types: false
    query_stream: false
    windows:
    - null
objective:
  kind: causal
  z_loss: 0.0
  label_smoothing: 0.0
  mask_rate: 0.15
  whole_words: false
  longest_span: 1
  mask_token_share: 0.8
  random_token_share: 0.1
  mask_copies: null
  sentence_task: null
  language_types: false
  generator_size: 0.25
  discriminator_weight: 50.0
  parts: 1
  memory: 0
  both_directions: false
  denoisers: {}
  framing: plain
  truncate_source: end
  window: 5
  negatives: 5
  subsample: 0.001
finetune: null
data:
  seq_len: 16
  target_len: null
  corpora:
    a:
      path: ../checksummed
      weight: 1.0
      schedule: null
      tokens: null
      language: null
      target_language: null
  temperature: null
  size_limit: null
  languages: null
  mask_documents: true
  workers: null
train:
  steps: 6
  tokens: null
  batch_size: 4
  microbatch_size: null
  ramp: null
  stages: null
  dropout: 0.1
  attention_dropout: 0.0
  activation_dropout: 0.0
  dropout_generator: hash
  seed: 0
optimizer:
  kind: muon
  learning_rate: 0.03
  beta1: 0.9
  beta2: 0.95
  epsilon: 1.0e-08
  bias_correction: true
  momentum: 0.95
  factored: true
  weight_decay: 0.1
  weight_decay_power: 1
  clip_norm: 1.0
schedule:
  kind: cosine
  warmup_tokens: null
  warmup_steps: null
  warmup_fraction: null
  hold_steps: 0
  decay_tokens: null
  decay_fraction: null
  final_fraction: 0.1
mesh:
  data: auto
  fsdp: -1
  sequence: 1
  tensor: 1
execution:
  dtype: auto
  fp8: false
  attention: auto
  layers: auto
  remat: none
  loss_chunk: null
  xla_options: []
checkpoint:
  every: 1000
  keep: 3
  keep_every: null
faults:
  patience: 20
  rewinds: 0
  spike: 1.5
  rewind_steps: 100
  stall_seconds: null
eval:
  every: 1000
  tokens: 1048576
  tasks: {}
log:
  every: 1
  peak_flops: null
  wandb: null
  trace_steps: null
