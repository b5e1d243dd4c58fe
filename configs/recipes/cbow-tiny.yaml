extends: skipgram-tiny
objective: {kind: cbow}
