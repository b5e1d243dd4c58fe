# XLM (Lample and Conneau 2019, §3): masked tokens in plain corpora (MLM) and in paired ones (TLM), with an
# embedding for each language. Recipes add the sizes, and set `token_types` to their number of languages.
model:
  vocab_size: 95000
  output_bias: true
  init: normal
  encoder:
    activation: gelu
    norm_placement: post
    norm_epsilon: 1e-12
    embedding_norm: true
    positions: learned
    token_types: 16
objective: {kind: masked, mask_rate: 0.15, language_types: true}
data: {mask_documents: false}
