"""SIGTERM and Ctrl-C: stop at once where no weight is changing, and otherwise at the end of the step."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Interrupts:
    def __init__(self) -> None:
        self.requested = False
        self._immediate = False

    def _handle(self, number: int, _: object) -> None:
        insists = self.requested and number == signal.SIGINT
        self.requested = True
        if self._immediate or insists:
            self._immediate = False
            raise KeyboardInterrupt

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Note signals without acting on them. A second Ctrl-C still acts."""
        self.requested = False
        on_main_thread = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if on_main_thread else ()
        previous = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    @contextmanager
    def immediate(self) -> Iterator[None]:
        self._immediate = True
        try:
            if self.requested:
                raise KeyboardInterrupt
            yield
        finally:
            self._immediate = False
