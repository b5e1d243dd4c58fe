# BART's block and its final noise (Lewis et al. 2020, §2 and §5.1). Recipes add the sizes.
# Released checkpoints have two unused positions.
model:
  vocab_size: 50265
  init: normal
  encoder:
    {activation: gelu, norm_placement: post, embedding_norm: true, positions: learned, position_offset: 2}
  decoder:
    {activation: gelu, norm_placement: post, embedding_norm: true, positions: learned, position_offset: 2}
objective:
  kind: denoising
  framing: bos
  denoisers:
    infill: {kind: infill, rate: 0.3, mean_span: 3, shuffle_sentences: true}
data: {mask_documents: true}
