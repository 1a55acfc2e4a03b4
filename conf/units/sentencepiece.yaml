kind: sentencepiece
pieces: 500
