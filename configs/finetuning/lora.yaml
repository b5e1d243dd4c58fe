# For any family. Hu et al. 2021, appendix D, use rates from 2e-4 to 5e-4 for all but their largest model.
extends: finetuning/encoder
optimizer: {learning_rate: 4e-4}
