# A transducer's greedy search.
method: greedy
