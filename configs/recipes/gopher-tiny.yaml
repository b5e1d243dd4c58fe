extends: [models/gopher, sizes/tiny]
model:
  init_std: 0.06
  decoder: {layers: 2, heads: 4}
