"""Opens the runtime that executes a run's rounds."""

import contextlib
from collections.abc import Iterator

from tff_wide.runtimes.compiled import CompiledRuntime
from tff_wide.runtimes.contract import Problem, Runtime
from tff_wide.runtimes.graph import GraphRuntime


@contextlib.contextmanager
def open_runtime(problem: Problem, *, compiled: bool, arranged: bool) -> Iterator[Runtime]:
    """The runtime that the settings name. With `compiled`, `graph` goes through XLA."""
    if problem.settings.runtime == "native":
        from tff_wide.runtimes import native

        with native.worker_context() as context:
            yield native.NativeRuntime(problem, context)
    elif compiled:
        yield CompiledRuntime(problem, arranged)
    else:
        yield GraphRuntime(problem)
