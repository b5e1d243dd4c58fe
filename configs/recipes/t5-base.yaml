extends: t5-small
model:
  width: 768
  encoder: {layers: 12, heads: 12}
  decoder: {layers: 12, heads: 12}
