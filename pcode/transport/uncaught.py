"""An uncaught exception ends the job. Left alone, MPI lets the other ranks wait for ever."""

import sys
from typing import Any

from pcode.transport.base import Transport


class _AbortingHook:
    def __init__(self) -> None:
        self.transports: list[Transport] = []
        self._report = sys.excepthook

    def __call__(self, kind: type[BaseException], error: BaseException, trace: Any) -> None:
        self._report(kind, error, trace)
        for transport in reversed(self.transports):  # one whose job is over does nothing
            transport.abort(1, f"{kind.__name__}: {error}")


def abort_on_uncaught(transport: Transport) -> None:
    if transport.size > 1:
        hook = sys.excepthook = sys.excepthook if isinstance(sys.excepthook, _AbortingHook) else _AbortingHook()
        hook.transports.append(transport)
