# Natural Questions without their documents, with GPT-3's beam search.
kind: generation
description: "Answer these questions:\n"
separator: "\n"
prompt: "Q: {question}?\nA:"
answer: "{answer}"
max_tokens: 20
beams: 4
