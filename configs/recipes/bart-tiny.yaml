extends: [models/bart, sizes/tiny-post-norm]
model:
  encoder: {layers: 2, heads: 4}
  decoder: {layers: 2, heads: 4}
