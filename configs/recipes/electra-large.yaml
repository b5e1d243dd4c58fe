# The paper's ELECTRA-400K. Its best model runs for 1.75M steps.
extends: electra-base
model:
  width: 1024
  encoder: {layers: 24, heads: 16}
objective: {generator_size: 0.25, mask_rate: 0.25}
train: {steps: 400_000, batch_size: 2048}
