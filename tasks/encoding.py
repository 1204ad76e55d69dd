from tasks.encode.encoding import Encoding  # noqa: F401  # MOVED
