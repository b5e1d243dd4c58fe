# Table 2.1 prints 24 heads of 128, which is not the width; 16 match appendix D's count.
extends: gpt3-125m
model:
  width: 2048
  decoder: {layers: 24, heads: 16}
train:
  batch_size: 512
  ramp: {tokens: 6e9}
optimizer: {learning_rate: 2e-4}
