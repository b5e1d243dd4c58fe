extends: t5-1.1-large
model:
  width: 2048
  encoder: {heads: 32, mlp_width: 5120}
  decoder: {heads: 32, mlp_width: 5120}
