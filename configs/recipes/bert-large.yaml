# The released checkpoint has 336M weights, which the paper calls 340M.
extends: bert-base
model:
  width: 1024
  encoder: {layers: 24, heads: 16}
