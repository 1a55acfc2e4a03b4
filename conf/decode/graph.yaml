# The search through a decoding graph, for a chain model or a CTC model.
method: graph
