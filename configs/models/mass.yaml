# MASS (Song et al. 2019, §3 and §4.1): XLM's block in both stacks, and a decoder that writes the masked half
# of a sentence. Recipes add the sizes, and set `token_types` to their number of languages.
model:
  vocab_size: 60000
  output_bias: true
  init: normal
  encoder:
    activation: gelu
    norm_placement: post
    norm_epsilon: 1e-12
    embedding_norm: true
    positions: learned
    token_types: 16
  decoder:
    activation: gelu
    norm_placement: post
    norm_epsilon: 1e-12
    embedding_norm: true
    positions: learned
    token_types: 16
objective:
  kind: denoising
  language_types: true
  denoisers:
    fragment: {kind: fragment, rate: 0.5}
data: {mask_documents: true}
