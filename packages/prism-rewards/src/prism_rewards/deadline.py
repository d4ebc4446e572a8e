"""Calling a sync or async function under a time limit."""

import asyncio
import functools
import inspect
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class Overdue(BaseException):
    """Not an Exception, so that a reward's own `except Exception` cannot swallow it."""


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop for the process, since async clients stay bound to the loop that they first ran on."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


@contextmanager
def _interrupt_after(timeout_s: float) -> Iterator[None]:
    """Rewards stay on the main thread and keep SIGALRM, since answer checkers set alarms of their own."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    done = threading.Event()

    def watch(thread: int) -> None:
        wait_s = timeout_s
        while not done.wait(wait_s):
            signal.pthread_kill(thread, signal.SIGVTALRM)
            wait_s = 0.1

    def interrupt(*_: object) -> None:
        if not done.is_set():
            raise Overdue

    previous = signal.signal(signal.SIGVTALRM, interrupt)
    watcher = threading.Thread(target=watch, args=[threading.get_ident()], daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
        signal.signal(signal.SIGVTALRM, previous)


def call_within(timeout_s: float, function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    with _interrupt_after(timeout_s):
        result = function(**arguments)
        if not inspect.iscoroutine(result):
            return result
        future = asyncio.run_coroutine_threadsafe(result, _event_loop())
        try:
            return future.result()
        finally:
            future.cancel()
