# SuperGLUE. Each candidate answer is an example; exact_match needs all those of a question right.
kind: choice
format: multirc
prompt: "{paragraph}\nQuestion: {question}\nAnswer: {answer}\nIs the answer correct?"
choices: [no, yes]
labels: [false, true]
answer: "{label}"
