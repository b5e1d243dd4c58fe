# Trains in seconds on a CPU.
extends: [gpt-tiny, models/llama]
model:
  vocab_size: 4096
  decoder: {kv_heads: 2, mlp_width: 176}
