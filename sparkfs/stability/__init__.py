"""Stability selection: keep the features that another selector selects on most subsamples.

`selector.StabilitySelector` is the estimator, and `subsampling.draw_subsamples` draws its
complementary halves of the rows.
"""
