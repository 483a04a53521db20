"""Process-level behaviour of commands: handling SIGTERM, SIGINT and SIGHUP, and tuning the garbage collector."""

import gc
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# One entry for each open `defer_interrupts` block: whether a signal has arrived during that block.
_deferred_interrupts: list[bool] = []


def create_stop_event() -> threading.Event:
    """Return an event that the first termination signal sets. The same signal again terminates the process."""
    stop_event = threading.Event()

    def request_stop(signal_number: int, _: object) -> None:
        signal.signal(signal_number, signal.SIG_DFL)
        threading.Thread(target=stop_event.set).start()  # The interrupted code may own the event's lock.

    _install_signal_handler(request_stop)
    return stop_event


@contextmanager
def exit_on_interrupt() -> Iterator[None]:
    """Make SIGINT terminate the process silently. An import may print, suppress or wrap a KeyboardInterrupt."""
    previous_handler = signal.getsignal(signal.SIGINT)
    if previous_handler != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)


def install_interrupt_handlers() -> None:
    """Make every termination signal raise KeyboardInterrupt, so that context managers release their resources."""
    _install_signal_handler(_raise_interrupt)


@contextmanager
def defer_interrupts() -> Iterator[None]:
    """Postpone the KeyboardInterrupt of `install_interrupt_handlers` until the block ends, or a second signal."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    interrupt_stack = _deferred_interrupts if is_main_thread else []
    interrupt_stack.append(False)
    try:
        yield
    finally:
        was_interrupted = interrupt_stack.pop()
    if was_interrupted:
        raise KeyboardInterrupt


@contextmanager
def freeze_gc_after_loading() -> Iterator[None]:
    """Exclude the objects that exist after the block from garbage collection, to speed up start-up and exit.

    Use it around imports and model loading, whose objects live until the process exits.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _raise_interrupt(*_: object) -> None:
    if not _deferred_interrupts or _deferred_interrupts[-1]:  # A second signal is not deferred.
        raise KeyboardInterrupt
    _deferred_interrupts[-1] = True


def _install_signal_handler(handler: Callable[..., object]) -> None:
    for name in ("SIGTERM", "SIGINT", "SIGHUP"):
        signal_number = getattr(signal, name, None)  # Windows has no SIGHUP.
        if signal_number is None:
            continue
        is_ignored_by_nohup = name == "SIGHUP" and signal.getsignal(signal_number) == signal.SIG_IGN
        if not is_ignored_by_nohup:
            signal.signal(signal_number, handler)
