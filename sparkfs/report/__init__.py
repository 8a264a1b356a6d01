"""The HTML report of a fitted selection. The entry point is `writer.writeReport`.

`replay` recovers the candidate columns from a Pipeline. `scoring` scores a model with and without
the dropped candidates: the user's in `estimator_scores`, or the reference GBT in `holdout`. `shift`
compares the test rows with the training rows, and `page` renders the result.
"""
