"""The disk cache of compiled kernels. It is disposable: any fault in it costs only time."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path


def directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "accel-emu"


@cache
def fingerprint() -> str:
    """Changes with the code that compiles kernels, for keys that do not hold its output."""
    package = Path(__file__).parents[1]
    paths = [
        path
        for layer in ("layout", "ir", "check", "backend")
        for path in (package / layer).rglob("*.py")
    ]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths))).hexdigest()


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """The bytes stored under `key`, which must hold all that they depend on."""
    name = hashlib.sha256(key.encode()).hexdigest()
    path = directory() / name

    def seal(payload: bytes) -> bytes:
        return hashlib.sha256(name.encode() + payload).digest()

    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == seal(stored[32:]):
            return stored[32:]
    payload = build()
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Renaming a private file lets other processes see all of it or none.
        with tempfile.TemporaryDirectory(dir=path.parent) as private:
            draft = Path(private, name)
            draft.write_bytes(seal(payload) + payload)
            draft.replace(path)
    return payload
