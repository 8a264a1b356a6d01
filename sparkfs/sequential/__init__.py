"""Forward, backward, floating, ranked and recursive selection by cross-validated score.

The entry point is `selector.SequentialFeatureSelector`. It creates the folds and a `ScorerFactory`,
then runs the `StepwiseSearch` or `RecursiveElimination` that `prepare_search` builds.
"""
