# Llama's block (Touvron et al. 2023, §2.2). Recipes add the sizes.
model:
  vocab_size: 32000
  tie_embeddings: false
  decoder: {norm: rms, activation: silu, gated: true, bias: false, positions: rotary}
