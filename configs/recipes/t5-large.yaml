# The released checkpoint has 738M weights, which the paper calls 770M.
extends: t5-small
model:
  width: 1024
  encoder: {layers: 24, heads: 16}
  decoder: {layers: 24, heads: 16}
