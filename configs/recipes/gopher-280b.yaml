# The batch doubles from 3M to 6M tokens "midway" (Hoffmann et al. 2022, Table 4): here at half of the tokens.
extends: gopher-7.1b
model:
  width: 16384
  decoder: {layers: 80, heads: 128}
train:
  batch_size: 3072
  stages: [[1536, 150e9]]
optimizer: {learning_rate: 4e-5}
