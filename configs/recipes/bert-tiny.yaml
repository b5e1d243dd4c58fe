extends: [models/bert, sizes/tiny-post-norm]
model:
  encoder: {layers: 2, heads: 4}
