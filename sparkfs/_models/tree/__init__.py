"""MLlib's tree models on binned arrays, and an adapter for xgboost.

`RandomForest`, `GradientBoosting` and `XGBoostLearner` implement `TreeLearner`. `TreeScorer`
cross-validates a learner on feature subsets.
"""
