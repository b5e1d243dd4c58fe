# BERT's block with fresh masks on every pass, no sentence task, and sequences that run across documents
# (Liu et al. 2019, §4). Released checkpoints have one token type and two unused positions.
model:
  vocab_size: 50265
  output_transform: true
  output_bias: true
  init: normal
  encoder:
    activation: gelu
    norm_placement: post
    embedding_norm: true
    positions: learned
    position_offset: 2
    token_types: 1
objective: {kind: masked, mask_rate: 0.15}
data: {mask_documents: false}
