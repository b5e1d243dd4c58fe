# The paper says 235M weights, but its shape holds 223M.
extends: albert-base
model:
  width: 4096
  encoder: {layers: 12, heads: 64}
