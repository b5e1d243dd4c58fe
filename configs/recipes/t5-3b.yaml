extends: t5-large
model:
  encoder: {heads: 32, head_width: 128, mlp_width: 16384}
  decoder: {heads: 32, head_width: 128, mlp_width: 16384}
