"""The interface to Spark: sessions, caches, distributed collections and file systems.

`context.open_fit_context` scopes the resources of a fit, `partitions.ExecutorCollection` runs
functions on executors, and `commit_protocol.VersionedDirectory` replaces a directory's contents.
"""
