"""Whether a drop-in is on, and with what settings. Any thread may change that."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

Settings = TypeVar("Settings")


@dataclass(eq=False)
class _Block(Generic[Settings]):
    settings: Settings | None  # None is off.


class Switch(Generic[Settings]):
    """It calls `apply` with what is in force after each change, and `start` on being turned on."""

    def __init__(self, apply: Callable[[Settings | None], None], start: Callable[[], None]) -> None:
        self._apply, self._start = apply, start
        # The program itself, and then each open `with` block. The latest is in force. Blocks of
        # several threads may end in any order.
        self._blocks: list[_Block[Settings]] = [_Block(None)]
        self._lock = lock = threading.RLock()
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )

    def in_force(self) -> Settings | None:
        return self._blocks[-1].settings

    def set(self, settings: Settings | None) -> None:
        with self._lock:
            self._start_for(settings)
            self._blocks[-1].settings = settings
            self._apply(settings)

    @contextlib.contextmanager
    def block(self, settings: Settings | None, *, may_start: bool = True) -> Iterator[None]:
        block = _Block(settings)
        try:
            with self._lock:
                self._start_for(settings if may_start else None)
                self._blocks.append(block)
                self._apply(settings)
            yield
        finally:
            with self._lock:
                self._blocks = [each for each in self._blocks if each is not block]
                self._apply(self.in_force())

    def _start_for(self, settings: Settings | None) -> None:
        if settings is not None and all(block.settings is None for block in self._blocks):
            self._start()
