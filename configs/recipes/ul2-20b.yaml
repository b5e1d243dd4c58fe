# Tay et al. 2022, §5.1: 1T tokens without dropout. The optimizer, the schedule and the z-loss are taken to be
# T5's. The released checkpoint has 19.5B weights. Every sample takes the 510 tokens that the prefix noise has
# room for, so the other noises leave some padding.
extends: models/ul2
model:
  width: 4096
  encoder: {layers: 32, heads: 16, mlp_width: 16384}
  decoder: {layers: 32, heads: 16, mlp_width: 16384}
objective: {z_loss: 1e-4}
data: {seq_len: 512, target_len: 512}
train: {steps: 2_000_000, batch_size: 1024, microbatch_size: auto}
optimizer: {kind: adafactor, learning_rate: 1e-2, beta1: 0, weight_decay: 0, clip_norm: null}
schedule: {kind: inverse_sqrt, hold_steps: 10_000}
execution: {remat: auto}
