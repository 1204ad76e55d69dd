from tasks.split.clients import number_of  # noqa: F401  # MOVED
