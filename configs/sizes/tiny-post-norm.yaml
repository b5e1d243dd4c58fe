# With the other tiny recipes' settings, a post-norm stack loses its input and stalls at token frequencies.
# Smaller branches, less momentum and a longer warm-up avoid that.
extends: sizes/tiny
model: {init: scaled, init_std: 0.125}
optimizer: {learning_rate: 1e-2, beta1: 0.5}
schedule: {kind: wsd, warmup_fraction: 0.3}
