# Continued pretraining of the model that `init_from` names. The architecture, objective, context, dropout,
# optimizer and learning rate come from the model, and the batch and the length from the corpora: see
# docs/continuing.md. The rate is warmed up and decayed again, as in Ibrahim et al. 2024.
train: {microbatch_size: auto}
schedule: {kind: cosine, warmup_fraction: 0.05, final_fraction: 0.1}
execution: {remat: auto}
checkpoint: {every: 200}
eval: {every: 200, tokens: 262144}
