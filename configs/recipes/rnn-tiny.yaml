# Elman 1990.
extends: lstm-tiny
model:
  decoder: {block: elman}
