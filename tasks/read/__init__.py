"""From a file, a folder, a name or a Python object to a `Source`. Begin at `dispatch.py`."""
