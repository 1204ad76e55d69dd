# MOVED
import sys

from tasks.read import public_sets

sys.modules[f"{__name__}.public_sets"] = public_sets
