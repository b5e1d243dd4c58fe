extends: t5-1.1-xl
model:
  width: 4096
  encoder: {heads: 64, mlp_width: 10240}
  decoder: {heads: 64, mlp_width: 10240}
