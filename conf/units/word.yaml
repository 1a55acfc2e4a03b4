kind: word
