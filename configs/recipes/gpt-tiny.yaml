extends: [models/gpt2, sizes/tiny]
model:
  init_std: 0.06  # GPT-2's 0.02 suits a width of 768; this narrow, it stalls at token frequencies
  decoder: {layers: 2, heads: 4}
