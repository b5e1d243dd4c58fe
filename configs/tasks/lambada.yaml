# Paperno et al. 2016, in OpenAI's version: the last word of each passage.
kind: likelihood
format: lambada
prompt: "{context}"
answer: "{word}"
