"""Boruta: select every feature that is more important than shuffled copies (shadows).

`selector.BorutaSelector` is the estimator. `rounds.run_rounds` records the importances of each
round, from `forest.BorutaForest` or a user's estimator, in a `binomial_test.BorutaTest`.
"""
