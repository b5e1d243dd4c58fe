extends: gopher-44m
model:
  width: 768
  decoder: {layers: 12, heads: 12}
