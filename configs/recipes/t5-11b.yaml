extends: t5-3b
model:
  encoder: {heads: 128, mlp_width: 65536}
  decoder: {heads: 128, mlp_width: 65536}
