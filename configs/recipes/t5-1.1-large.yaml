extends: t5-1.1-small
model:
  width: 1024
  encoder: {layers: 24, heads: 16, mlp_width: 2816}
  decoder: {layers: 24, heads: 16, mlp_width: 2816}
