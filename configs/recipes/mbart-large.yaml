# mBART25 (Liu et al. 2020, §2). The paper says about 680M weights; the released checkpoint has 611M.
# Its "128K tokens per GPU" on 256 GPUs would be eight times BART's batch, which it says it matches; this is
# BART's. The peak, warm-up and weight decay are unpublished, and follow bart-large. Dropout stays at 0.1,
# where the paper halves it at step 250,000 and ends it at 400,000. Languages are sampled with α = 0.7.
extends: models/mbart
model:
  width: 1024
  max_positions: 1024
  encoder: {layers: 12, heads: 16}
  decoder: {layers: 12, heads: 16}
data: {seq_len: 512, temperature: 1.4286}
train: {steps: 500_000, batch_size: 8000, microbatch_size: auto, dropout: 0.1}
optimizer: {learning_rate: 4e-4, beta2: 0.98, epsilon: 1e-6, weight_decay: 0.01, clip_norm: null}
schedule: {kind: linear, warmup_steps: 30_000, final_fraction: 0}
execution: {remat: auto}
