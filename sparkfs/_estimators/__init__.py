"""Introspection of the Params of a user's estimator and evaluator.

`spec.EstimatorSpec` gives their columns and metric. `evaluators.create_metric` and
`tree_learners.create_tree_learner` translate them for the fast scorers, and
`slot_params.select_slots` remaps the Params that hold slot indices.
"""
