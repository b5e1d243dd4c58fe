# Four IsoFLOP profiles in under an hour on two CPU cores. It wants 12 MB of text or more, as bytes.
extends: sizes/bytes
sweep:
  budgets: [2.5e11, 6.3e11, 1.6e12, 4e12]
  widths: [16, 24, 32, 40, 48, 64, 80, 96]
  sizes: 5
  tokens_per_parameter: 35
  batch_multiple: 1
