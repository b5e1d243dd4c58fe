# T5 1.1 has release notes but no paper. They change the block and the shapes, and turn dropout off; the rest
# is taken to be T5's. The larger sizes extend this one.
extends: [t5-small, models/t5-1.1]
model:
  width: 512
  encoder: {layers: 8, heads: 6, head_width: 64, mlp_width: 1024}
  decoder: {layers: 8, heads: 6, head_width: 64, mlp_width: 1024}
train: {dropout: 0, attention_dropout: 0, activation_dropout: 0}
