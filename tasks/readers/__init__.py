"""From a file, a folder, a name or a Python object to cells or arrays."""
