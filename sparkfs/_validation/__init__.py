"""Cross-validation folds, metrics and the paired test. Nothing here imports pyspark.

The entry points are `folds.Folds`, `metrics.Metric`, `paired_test.PairedTest` and `scorer.Scorer`.
"""
