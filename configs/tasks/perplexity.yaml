# Any text. A plain file is one document.
kind: likelihood
answer: "{text}"
