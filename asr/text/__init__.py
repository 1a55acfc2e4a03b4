"""Text normalisation, tokenizers, lexicons and n-gram language models."""
