# Brown et al. 2020, Table 2.1 and appendix B. The larger sizes extend this one.
# The batch grows from 32k tokens over "4 to 12 billion tokens, depending on the model size":
# here 4B for batches of 0.5M tokens, 6B for 1M, 9B for 2M and 12B for 3.2M.
extends: [models/gpt3, mixtures/gpt3]
model:
  width: 768
  decoder: {layers: 12, heads: 12}
data: {seq_len: 2048, mask_documents: false}
train:
  tokens: 300e9
  batch_size: 256
  microbatch_size: auto
  ramp: {start: 16, tokens: 4e9}
optimizer: {learning_rate: 6e-4, beta1: 0.9, beta2: 0.95, epsilon: 1e-8, weight_decay: 0.1, clip_norm: 1.0}
schedule: {kind: cosine, warmup_tokens: 375e6, decay_tokens: 260e9, final_fraction: 0.1}
execution: {remat: auto}
