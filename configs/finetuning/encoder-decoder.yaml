# Raffel et al. 2020, §3.1.2, with a batch and a length that suit small sets.
extends: finetuning/encoder
train: {activation_dropout: 0.1}
optimizer: {kind: adafactor, learning_rate: 1e-3, beta1: 0, weight_decay: 0, clip_norm: null}
schedule: {kind: constant, warmup_fraction: 0}
