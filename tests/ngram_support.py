"""N-gram models as plain dictionaries, for tests to compare the arrays with."""


def listed(model):
    """Return log10 of the probability and of the back-off weight of each n-gram."""
    rows = {}
    shorter = [()]
    for n in range(1, model.order + 1):
        level = model.level(n)
        ngrams = [(*shorter[place], model.vocabulary[word]) for place, word in zip(*level[:2], strict=True)]
        rows |= zip(ngrams, zip(level.score.tolist(), level.backoff.tolist(), strict=True), strict=True)
        shorter = ngrams
    return rows


def reference_log10(rows, order, history, word):
    """Back off as the ARPA format defines it."""
    ngram = (*history, word)[-order:]
    if ngram in rows:
        return rows[ngram][0]
    return rows.get(ngram[:-1], (0, 0))[1] + reference_log10(rows, order, ngram[1:-1], word)
