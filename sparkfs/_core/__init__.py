"""Array operations, numba compilation and partitioned collections. Nothing here imports pyspark.

The entry points are `collection.PartitionedCollection`, `jit.kernel` and `moments.Moments`.
"""
