# SuperGLUE.
kind: choice
format: wic
prompt: "Sentence 1: {sentence1}\nSentence 2: {sentence2}\n\
  Question: Is the word '{word}' used in the same way in the two sentences above?\nAnswer:"
choices: [no, yes]
labels: [false, true]
answer: "{label}"
