extends: xlnet-base
model:
  width: 1024
  encoder: {layers: 24, heads: 16}
