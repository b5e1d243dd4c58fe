# T5's block with SwiGLU and, as in the released 20B model, a tied output layer; and the mixture of seven
# denoisers (Tay et al. 2022, §3.1.2). Recipes add the sizes. The denoisers follow a re-implementation and are
# unconfirmed by the paper's own table; their equal weights are our choice.
extends: models/t5
model:
  encoder: {activation: silu, gated: true}
  decoder: {activation: silu, gated: true}
objective:
  denoisers:
    r_short: {kind: spans, mean_span: 3, rate: 0.15, tag: "[NLU]"}
    r_medium: {kind: spans, mean_span: 8, rate: 0.15, tag: "[NLU]"}
    s: {kind: prefix, rate: 0.25, tag: "[S2S]"}
    x_short_heavy: {kind: spans, mean_span: 3, rate: 0.5, tag: "[NLG]"}
    x_medium_heavy: {kind: spans, mean_span: 8, rate: 0.5, tag: "[NLG]"}
    x_long: {kind: spans, mean_span: 64, rate: 0.15, tag: "[NLG]"}
    x_long_heavy: {kind: spans, mean_span: 64, rate: 0.5, tag: "[NLG]"}
