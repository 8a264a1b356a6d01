"""Least squares and generalized linear models, fitted for many feature subsets at a time.

The entry points are `LeastSquaresScorer` and `GlmScorer`, which both take a `LinearProblem`.
"""
