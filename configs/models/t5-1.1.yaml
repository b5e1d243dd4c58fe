# T5 with a gated GELU (Shazeer 2020) and an output layer of its own. Recipes add the sizes.
extends: models/t5
model:
  tie_embeddings: false
  scale_logits: false
  encoder: {activation: gelu_tanh, gated: true}
  decoder: {activation: gelu_tanh, gated: true}
