extends: [models/albert, sizes/tiny-post-norm]
model:
  embedding_width: 32
  encoder: {layers: 2, heads: 4}
optimizer: {kind: lamb, learning_rate: 3e-2, weight_decay: 0.01}
