"""Creates the `Scorer` that cross-validates the user's estimator on subsets of the candidates.

`factory.create_scorer_factory` chooses a linear or tree engine, or falls back to MLlib fits.
`ranking.create_ranker` chooses how recursive elimination ranks the candidates.
"""
