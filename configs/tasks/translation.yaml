# Aligned files. A decoder sees `source = target` pairs, and an encoder-decoder without shots the source alone.
kind: generation
prompt: "{source}"
answer: "{target}"
delimiter: " = "
beams: 4
metrics: [bleu]
