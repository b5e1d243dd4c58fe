# ELECTRA's discriminator, which is BERT's encoder, and its task (Clark et al. 2020, §2 and appendix A).
# The objective adds the generator and both heads. Recipes add the sizes.
model:
  vocab_size: 30522
  init: normal
  encoder:
    activation: gelu
    norm_placement: post
    norm_epsilon: 1e-12
    embedding_norm: true
    positions: learned
    token_types: 2
objective:
  kind: replaced_token
  mask_rate: 0.15
  mask_token_share: 0.85
  random_token_share: 0
  discriminator_weight: 50
data: {mask_documents: false}
