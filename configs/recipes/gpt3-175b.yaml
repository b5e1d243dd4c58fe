# The paper's batch of 3.2M tokens is taken as 1,536 sequences.
extends: gpt3-125m
model:
  width: 12288
  decoder: {layers: 96, heads: 96}
train:
  batch_size: 1536
  ramp: {tokens: 12e9}
optimizer: {learning_rate: 6e-5}
