# With 137B's head width and MLP ratio, the layers hold 8.59B weights.
extends: lamda-2b
model:
  width: 4096
  decoder: {layers: 16, heads: 64, mlp_width: 32768}
train: {steps: 521_000}
