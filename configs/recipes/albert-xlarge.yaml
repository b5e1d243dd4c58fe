extends: albert-base
model:
  width: 2048
  encoder: {layers: 24, heads: 32}
