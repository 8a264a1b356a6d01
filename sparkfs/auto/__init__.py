"""AutoSelector: runs the other selectors on one open table, from raw columns to a small set.

`selector` resolves the Params, with the defaults of `estimators` and the checks of `label`. Then
`stages.run_stages` calls `screening`, BorutaSelector and `search`, with the scorers of `scoring`.
"""
