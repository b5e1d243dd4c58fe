# wiki.test.raw as lm-evaluation-harness scores it: by article, detokenized, and counted on the original.
kind: likelihood
format: wikitext
answer: "{text}"
