# PaLM's block and loss (Chowdhery et al. 2022, §2 and §5). Recipes add the sizes.
model:
  vocab_size: 256000
  scale_logits: true
  init: fan_in
  init_std: 1.0
  decoder: {block: parallel, kv_heads: 1, activation: silu, gated: true, bias: false, positions: rotary}
objective: {kind: causal, z_loss: 1e-4}
data: {mask_documents: false}
