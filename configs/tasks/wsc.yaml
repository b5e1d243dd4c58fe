# SuperGLUE.
kind: choice
format: wsc
prompt: "Passage: {passage}\n\
  Question: In the passage above, does the pronoun \"*{pronoun}*\" refer to \"*{noun}*\"?\nAnswer:"
choices: [no, yes]
labels: [false, true]
answer: "{label}"
