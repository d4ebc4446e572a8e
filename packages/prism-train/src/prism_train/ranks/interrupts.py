"""Signals that end a process: stop at once where no weight is changing, and otherwise at the end of the step."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# From a closed terminal, and from schedulers such as Slurm. Any that is ignored, as under nohup, or handled stays so.
_OTHERS = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)


class Interrupts:
    def __init__(self) -> None:
        self.requested = self.insisted = False
        self._immediate = False

    def _handle(self, number: int, _: object) -> None:
        self.insisted = self.requested and number == signal.SIGINT
        self.requested = True
        if self._immediate or self.insisted:
            self._immediate = False
            raise KeyboardInterrupt

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Note signals without acting on them. A second Ctrl-C still acts."""
        self.requested = self.insisted = False
        on_main_thread = threading.current_thread() is threading.main_thread()
        others = [number for number in _OTHERS if signal.getsignal(number) == signal.SIG_DFL]
        numbers = (signal.SIGINT, signal.SIGTERM, *others) if on_main_thread else ()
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
