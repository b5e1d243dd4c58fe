extends: lamda-2b
model:
  width: 8192
  decoder: {layers: 64, heads: 128, mlp_width: 65536}
train: {steps: 3_000_000}
