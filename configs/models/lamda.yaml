# LaMDA's block (Thoppilan et al. 2022, §3). The paper names T5's relative attention and a gated GELU, and
# no more; the norms, the lack of biases and the initialisation here are T5's too. Recipes add the sizes.
model:
  vocab_size: 32000
  scale_logits: true
  init: fan_in
  init_std: 1.0
  decoder:
    {norm: rms, norm_epsilon: 1e-6, activation: gelu_tanh, gated: true, bias: false, positions: bucketed}
objective: {kind: causal}
data: {mask_documents: false}
