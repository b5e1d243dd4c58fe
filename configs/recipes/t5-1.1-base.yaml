extends: t5-1.1-small
model:
  width: 768
  encoder: {layers: 12, heads: 12, mlp_width: 2048}
  decoder: {layers: 12, heads: 12, mlp_width: 2048}
