from tasks.split.partitions import partition  # noqa: F401  # MOVED
