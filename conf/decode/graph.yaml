# A chain model's search through its decoding graph.
method: graph
