"""The graphs of LF-MMI: denominator, numerators and the decoding graph."""
