# SuperGLUE.
kind: choice
prompt: "{passage}\nQuestion: {question}?\nAnswer:"
choices: [no, yes]
labels: [false, true]
answer: "{label}"
