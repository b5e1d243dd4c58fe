# Devlin et al. 2019, appendix A.3. The warm-up is that of the released code. Its Adam has no bias correction,
# without which short runs often fail (Mosbach et al. 2021), so we keep that.
objective: {kind: finetune}
train: {batch_size: 32, dropout: 0.1, attention_dropout: 0.1}
optimizer: {learning_rate: 2e-5, beta2: 0.999, epsilon: 1e-6, weight_decay: 0.01, clip_norm: 1.0}
schedule: {kind: linear, warmup_fraction: 0.1, final_fraction: 0}
checkpoint: {keep: 2}
