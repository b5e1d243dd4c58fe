# SuperGLUE, which reports accuracy and macro_f1.
kind: choice
prompt: "{premise}\nQuestion: {hypothesis}. True, False, or Neither?\nAnswer:"
choices: [True, False, Neither]
labels: [entailment, contradiction, neutral]
answer: "{label}"
