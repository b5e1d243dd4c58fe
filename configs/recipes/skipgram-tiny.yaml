# Mikolov et al. 2013, with the defaults of the released code. It uses plain SGD, on one word at a time.
extends: sizes/tiny
model: {width: 100, tie_embeddings: false, init_std: 0.01}
objective: {kind: skipgram, window: 5, negatives: 5, subsample: 1e-3}
train: {batch_size: 128}
optimizer: {learning_rate: 2e-2, beta2: 0.999, weight_decay: 0, clip_norm: null}
schedule: {kind: linear, warmup_fraction: 0.02, final_fraction: 0}
