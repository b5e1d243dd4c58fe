# The first GPT's block (Radford et al. 2018, §4.1): norms follow the residual sums. Recipes add the sizes.
model:
  vocab_size: 40478
  init: normal
  decoder: {norm: layer, norm_placement: post, activation: gelu_tanh, bias: true, positions: learned}
objective: {kind: causal}
data: {mask_documents: false}
