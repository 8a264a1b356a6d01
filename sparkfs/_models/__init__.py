"""Models that are fitted on NumPy arrays, without importing pyspark.

The entry points are the subset scorers in `linear.scorer` and `tree.scorer`, and
`slot_params.remap_slot_params`.
"""
