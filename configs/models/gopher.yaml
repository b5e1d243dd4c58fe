# Gopher's and Chinchilla's block (Rae et al. 2021, §3.1): GPT-2's, with RMSNorm and Transformer-XL's
# relative positions. Recipes add the sizes.
model:
  vocab_size: 32000
  decoder: {norm: rms, activation: gelu_tanh, bias: true, attention_bias: false, positions: relative}
objective: {kind: causal}
data: {mask_documents: false}
