# SuperGLUE's JSON Lines, or the XML of Roemmele et al. 2011.
kind: choice
format: copa
prompt: "{context}"
choices: ["{endings}"]
answer: "{label}"
label_format: from_0
