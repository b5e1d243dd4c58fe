# SuperGLUE. The query is scored with each of the passage's entities in its gap.
kind: choice
format: record
prompt: "{context}  -"
choices: ["{endings}"]
labels: ["{entities}"]
answer: "{answers}"
normalize: none
