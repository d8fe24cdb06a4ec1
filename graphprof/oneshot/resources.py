"""Objects whose state lies outside Python, and so can neither be copied nor put back."""

from __future__ import annotations

import threading

from graphprof.discovery.adapters import package_of

LOCKS = (type(threading.Lock()), type(threading.RLock()))  # They have no state between calls.
_PACKAGES = frozenset(
    """threading _thread queue _queue socket _socket ssl io _io asyncio _asyncio concurrent multiprocessing subprocess
    sqlite3 selectors mmap http grpc""".split()  # noqa: SIM905
)


def is_resource(cls: type) -> bool:
    return cls not in LOCKS and any(package_of(base) in _PACKAGES for base in cls.__mro__)
