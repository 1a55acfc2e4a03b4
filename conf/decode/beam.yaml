# A transducer's beam search. With lm.arpa or lm.corpus, it adds the scores of a word n-gram.
method: beam
beam: 4
