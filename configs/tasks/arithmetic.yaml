# GPT-3's files, whose contexts and completions bring their own spacing. exact_match would ignore a minus.
kind: generation
prompt: "{context}"
answer: "{completion}"
delimiter: ""
separator: ""
max_tokens: 8
extract: '^\s*(-?\d+)'
metrics: [accuracy]
