# LSTMs against Transformers at equal tokens, each at its best learning rate (Kaplan et al. 2020, Figure 7).
extends: sizes/bytes
model:
  vocab_size: 1024
  width: 64
  init: fan_in
  init_std: 0.125
  decoder: {layers: 2, heads: 4, mlp_width: 176}
data: {seq_len: 256, mask_documents: true}
sweep:
  widths: [32, 64, 128]
  grid:
    model.decoder: [{block: serial}, {block: lstm, positions: none}]
    optimizer.learning_rate: [4e-3, 8e-3, 16e-3, 32e-3]
