# Hochreiter and Schmidhuber 1997, with the forget gate of Gers et al. 2000.
extends: sizes/tiny
model:
  init: fan_in
  init_std: 0.125  # of the embeddings: 1 / √width
  decoder: {layers: 2, block: lstm, positions: none}
optimizer: {learning_rate: 1e-2}
