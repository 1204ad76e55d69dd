"""From a file, a name or a Python object to examples."""
