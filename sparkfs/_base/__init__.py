"""The base Estimator and Model, their Params, and persistence.

A selector subclasses `estimator.Selector` and returns a `selection.SelectionResult`.
`model.SelectorModel` applies the selection, and `persistence.Persistent` saves and loads both.
"""
