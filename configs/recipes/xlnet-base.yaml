# Yang et al. 2019, appendix A.4.1, which gives XLNet-Large's settings; using them at this size is our choice.
# The released code carries memory from step to step. Here it stays within a sample of four of the paper's
# sequences, so 2,048 samples are its batch of 8,192. Adam is the released code's, without bias correction;
# its clipping threshold is taken to be BERT's.
extends: models/xlnet
model:
  width: 768
  encoder: {layers: 12, heads: 12}
objective: {parts: 4, memory: 384}
data: {seq_len: 2048}
train: {steps: 500_000, batch_size: 2048, microbatch_size: auto, dropout: 0.1, attention_dropout: 0.1}
optimizer:
  learning_rate: 4e-4
  beta2: 0.999
  epsilon: 1e-6
  bias_correction: false
  weight_decay: 0.01
  clip_norm: 1.0
schedule: {kind: linear, warmup_steps: 40_000, final_fraction: 0}
execution: {remat: auto}
