# GPT-2's block (Radford et al. 2019, §2.3). Recipes add the sizes.
model:
  vocab_size: 50257
  tie_embeddings: true
  decoder: {norm: layer, activation: gelu_tanh, bias: true, positions: learned}
