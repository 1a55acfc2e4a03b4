# Word pieces, which SentencePiece learns from the training text.
kind: sentencepiece
pieces: 500
