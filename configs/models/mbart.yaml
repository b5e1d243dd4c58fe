# Multilingual BART (Liu et al. 2020, §2.2). The paper adds a norm at the top of each stack; the released
# model also normalises before each sublayer, and scales its embeddings. Recipes add the sizes.
model:
  vocab_size: 250027
  scale_embeddings: true
  init: normal
  encoder:
    {activation: gelu, norm_placement: pre, embedding_norm: true, positions: learned, position_offset: 2}
  decoder:
    {activation: gelu, norm_placement: pre, embedding_norm: true, positions: learned, position_offset: 2}
objective:
  kind: denoising
  framing: language
  denoisers:
    infill: {kind: infill, rate: 0.35, mean_span: 3.5, whole_words: true, shuffle_sentences: true}
data: {mask_documents: true}
