# GPT-2's block, with alternating dense and banded layers (Brown et al. 2020, §2.1).
# The paper gives no band width; 256 is GPT-Neo's.
extends: models/gpt2
model:
  max_positions: 2048
  decoder: {windows: [null, 256]}
