"""The other end of `compare.loop_in`. It runs in other environments, so it imports no package."""

import json
import sys
import time
from collections.abc import Callable


def serve(make_round: Callable[..., Callable[[], object]]) -> None:
    """Answers each line, a case in JSON or the word `round`, with the seconds of one round."""
    clock = getattr(time, sys.argv[1])
    for line in sys.stdin:
        if line.strip() != "round":
            run = make_round(**json.loads(line))
        started = clock()
        run()
        print(clock() - started, flush=True)
