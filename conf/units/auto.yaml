# The tokenizer is chosen from the text of a custom corpus.
kind: auto
pieces: auto
algorithm: auto
