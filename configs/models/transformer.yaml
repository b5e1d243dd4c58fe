# The original Transformer and its loss (Vaswani et al. 2017, §3 and §5.4), with the English-German
# vocabulary of "about 37000". Recipes add the sizes, and an `init_std` of 1 / √width.
model:
  vocab_size: 37000
  scale_embeddings: true
  init: fan_in
  encoder: {norm_placement: post, activation: relu, attention_bias: false, positions: sinusoidal}
  decoder: {norm_placement: post, activation: relu, attention_bias: false, positions: sinusoidal}
objective: {kind: pairs, label_smoothing: 0.1}
data: {mask_documents: true}
