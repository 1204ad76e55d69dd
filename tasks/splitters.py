from tasks.split.splitters import folds, folds_of_groups  # noqa: F401  # MOVED
