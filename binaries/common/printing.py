from binaries.common.answering import print_report as report  # noqa: F401  # MOVED
