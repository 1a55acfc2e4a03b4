# Each word of the training text is a token.
kind: word
