"""QualityFilter: drops empty, constant, identifier, drifting and uninformative columns.

The entry point is `selector.QualityFilter`. It calls `passes.compute_profile` for the value counts,
`identifiers.find_ids` for identifiers, and `passes.compare_groups` for PSI and information value.
`drift` compares new data with the `reference.ReferenceBins` that a Model saves.
"""
