extends: electra-small
model:
  width: 768
  embedding_width: null
  encoder: {layers: 12, heads: 12}
objective: {generator_size: 0.33333333}
data: {seq_len: 512}
train: {steps: 766_000, batch_size: 256}
optimizer: {learning_rate: 2e-4}
