# The paper's shape holds 1.37B weights, which its name rounds up.
extends: gopher-44m
model:
  width: 2048
  decoder: {layers: 24, heads: 16}
optimizer: {learning_rate: 2e-4}
