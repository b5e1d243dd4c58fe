# Zellers et al. 2019.
kind: choice
format: hellaswag
prompt: "{context}"
choices: ["{endings}"]
answer: "{label}"
label_format: from_0
