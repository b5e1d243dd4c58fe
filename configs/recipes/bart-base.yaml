# Lewis et al. 2020, §5.1, which gives the large model's batch and steps; using them at this size is our
# choice. So are RoBERTa's context, optimizer and schedule, on which the paper is silent. The dropouts are
# the released model's, and stay on; the paper turns them off for the last 10% of the steps.
extends: models/bart
model:
  width: 768
  max_positions: 1024
  encoder: {layers: 6, heads: 12}
  decoder: {layers: 6, heads: 12}
data: {seq_len: 512}
train:
  steps: 500_000
  batch_size: 8000
  microbatch_size: auto
  dropout: 0.1
  attention_dropout: 0.1
  activation_dropout: 0.1
optimizer: {learning_rate: 6e-4, beta2: 0.98, epsilon: 1e-6, weight_decay: 0.01, clip_norm: null}
schedule: {kind: linear, warmup_steps: 24_000, final_fraction: 0}
execution: {remat: auto}
