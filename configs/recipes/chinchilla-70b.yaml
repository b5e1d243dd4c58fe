# Hoffmann et al. 2022, §4.1 and Table 4: Gopher's setup, with AdamW and 1.4T tokens. The weight decay is our
# choice. The batch doubles from 1.5M to 3M tokens "midway": here at half of the tokens.
extends: [gopher-280b, mixtures/chinchilla]
model:
  width: 8192
  decoder: {layers: 80, heads: 64}
train:
  tokens: 1400e9
  batch_size: 1536
  stages: [[768, 700e9]]
optimizer: {learning_rate: 1e-4, weight_decay: 0.1}
