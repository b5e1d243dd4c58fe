# T5's block and span corruption (Raffel et al. 2020, §2.1 and §3.3.4). Recipes add the sizes.
# The vocabulary is 32,000 pieces, 100 sentinels and padding to a multiple of 128.
model:
  vocab_size: 32128
  scale_logits: true
  init: fan_in
  init_std: 1.0
  encoder:
    norm: rms
    norm_epsilon: 1e-6
    activation: relu
    bias: false
    scale_scores: false
    positions: bucketed
  decoder:
    norm: rms
    norm_epsilon: 1e-6
    activation: relu
    bias: false
    scale_scores: false
    positions: bucketed
objective:
  kind: denoising
  denoisers:
    spans: {kind: spans, rate: 0.15, mean_span: 3}
data: {mask_documents: false}
