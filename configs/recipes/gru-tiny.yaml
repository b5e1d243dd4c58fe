# Cho et al. 2014.
extends: lstm-tiny
model:
  decoder: {block: gru}
