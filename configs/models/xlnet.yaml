# XLNet's two-stream block and its task (Yang et al. 2019, §2): 85 of 512 tokens are predicted, in spans of
# up to five words, as in the released code. Recipes add the sizes, `parts` and `memory`.
model:
  vocab_size: 32000
  output_bias: true
  init: normal
  encoder:
    activation: gelu
    norm_placement: post
    norm_epsilon: 1e-12
    attention_bias: false
    positions: relative
    relative_types: true
    query_stream: true
objective: {kind: permutation, mask_rate: 0.166, whole_words: true, longest_span: 5, both_directions: true}
data: {mask_documents: false}
