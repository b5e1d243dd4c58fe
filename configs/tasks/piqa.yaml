# Bisk et al. 2020.
kind: choice
format: piqa
prompt: "Question: {goal}\nAnswer:"
choices: ["{sol1}", "{sol2}"]
labels: [0, 1]
answer: "{label}"
