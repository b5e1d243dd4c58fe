extends: [models/gpt1, sizes/tiny-post-norm]
model:
  decoder: {layers: 2, heads: 4}
