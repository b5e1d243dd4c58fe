# The best learning rate over 8 times the width, with muP and without.
extends: sizes/bytes
model:
  width: 32
  init_std: 0.1
  decoder: {layers: 2, heads: 2, mlp_width: 96}
train: {steps: 400}
schedule: {warmup_fraction: 0.1}
eval: {tokens: 32768}
sweep:
  widths: [32, 64, 128, 256]
  depth_power: 0
  keep: [schedule, eval.every]
  grid:
    model.mup: [null, {base_width: 32, base_head_width: 16}]
    optimizer.learning_rate: [5e-4, 1e-3, 2e-3, 4e-3, 8e-3, 16e-3, 32e-3, 64e-3]
