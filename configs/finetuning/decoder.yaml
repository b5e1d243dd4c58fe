# Radford et al. 2018, §4.1.
extends: finetuning/encoder
optimizer: {learning_rate: 6.25e-5, epsilon: 1e-8}
schedule: {warmup_fraction: 0.002}
