# Meena's Evolved Transformer cells (Adiwardana et al. 2020, §3.2; So et al. 2019), which answer a dialogue's
# latest turns. Recipes add the sizes, and an `init_std` of 1 / √width.
model:
  vocab_size: 8192
  scale_embeddings: true
  init: fan_in
  encoder:
    block: evolved
    activation: relu
    norm_epsilon: 1e-6
    attention_bias: false
    positions: sinusoidal
  decoder:
    block: evolved
    activation: relu
    norm_epsilon: 1e-6
    attention_bias: false
    positions: sinusoidal
objective: {kind: pairs, truncate_source: start}
data: {mask_documents: true}
