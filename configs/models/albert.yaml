# BERT's block, shared by all layers, with masks on runs of up to three words and sentence-order prediction
# (Lan et al. 2020, §3.1 and §4.1). Recipes add the sizes, among them a narrow `embedding_width`.
model:
  vocab_size: 30000
  output_transform: true
  output_bias: true
  init: normal
  encoder:
    shared_layers: true
    activation: gelu_tanh
    norm_placement: post
    norm_epsilon: 1e-12
    embedding_norm: true
    positions: learned
    token_types: 2
objective: {kind: masked, mask_rate: 0.15, whole_words: true, longest_span: 3, sentence_task: order}
data: {mask_documents: false}
