# Each character is a token.
kind: char
