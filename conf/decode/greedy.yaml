# Greedy search, for a transducer or a CTC model.
method: greedy
