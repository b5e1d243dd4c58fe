# BERT's block and tasks (Devlin et al. 2019, §3.1), with the uncased vocabulary. Recipes add the sizes.
# The released code writes ten masked copies of the data in advance.
model:
  vocab_size: 30522
  output_transform: true
  output_bias: true
  init: normal
  encoder:
    activation: gelu
    norm_placement: post
    norm_epsilon: 1e-12
    embedding_norm: true
    positions: learned
    token_types: 2
objective: {kind: masked, mask_rate: 0.15, mask_copies: 10, sentence_task: next}
data: {mask_documents: false}
