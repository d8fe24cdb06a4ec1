"""Reading and writing whole files safely."""

from __future__ import annotations

import os
from pathlib import Path

FilePath = str | os.PathLike[str]


def write_file(path: FilePath, content: str | bytes) -> None:
    """Write beside the target and rename, so that a failure leaves the old file whole."""
    data = content.encode() if isinstance(content, str) else content
    target = Path(path)
    if target.exists() and not target.is_file():  # A pipe or a device must not be replaced.
        target.write_bytes(data)
        return
    target = target.resolve()
    draft = target.with_name(f".graphprof-{os.urandom(8).hex()}.tmp")
    try:
        with draft.open("xb") as file:
            if target.exists():
                draft.chmod(target.stat().st_mode)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        draft.unlink(missing_ok=True)


def read_file(path: FilePath, limit: int) -> bytes:
    with open(path, "rb") as file:
        # A pipe has no size, so the read is bounded too.
        if os.fstat(file.fileno()).st_size > limit or len(data := file.read(limit + 1)) > limit:
            raise ValueError(f"{os.fspath(path)} is larger than the limit of {limit >> 20} MiB")
    return data
