# SuperGLUE.
kind: choice
prompt: "{premise}\nQuestion: {hypothesis} True or False?\nAnswer:"
choices: [True, False]
labels: [entailment, not_entailment]
answer: "{label}"
