# Thoppilan et al. 2022, §3 and Table 27. The larger sizes extend this one. The paper gives batches of 256K
# tokens, but no context, optimizer or schedule: a context of 1,024 and T5's Adafactor are our choice.
# Only 137B has a published head width (128) and MLP (8 × width). With the same here, the layers hold 2.10B
# weights; the names leave out the embeddings.
extends: models/lamda
model:
  width: 2560
  decoder: {layers: 10, heads: 40, head_width: 128, mlp_width: 20480}
data: {seq_len: 1024}
train: {steps: 501_000, batch_size: 256, microbatch_size: auto}
optimizer: {kind: adafactor, learning_rate: 1e-2, beta1: 0, weight_decay: 0, clip_norm: null}
schedule: {kind: inverse_sqrt, hold_steps: 10_000}
execution: {remat: auto}
