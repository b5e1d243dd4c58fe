# Table 2.1 prints width 5140; 40 heads of 128 are 5120, which matches appendix D's count.
extends: gpt3-125m
model:
  width: 5120
  decoder: {layers: 40, heads: 40}
train:
  batch_size: 1024
  ramp: {tokens: 9e9}
optimizer: {learning_rate: 1e-4}
