"""The selectors that use pairwise associations: CorrelationFilter and MRMRSelector.

`passes.AssociationCalculator` computes the matrix. `selector.CorrelationFilter` drops columns from
it with `pruning`, and `mrmr_selector.MRMRSelector` ranks them with `mrmr`.
"""
