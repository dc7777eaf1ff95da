"""Makes and saves figures, without pyplot's windows or its global state."""

import io
import os
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeAlias

from accel_emu.errors import ArgumentError, BackendError
from accel_emu.tables import printable

Target: TypeAlias = str | os.PathLike[str] | None
# Names from users' code may hold a `$`.
_STYLE = {"text.parse_math": False, "text.usetex": False, "font.size": 9, "axes.titlesize": 9}


def _png(made: Any) -> bytes:
    made.savefig(file := io.BytesIO(), format="png")
    return file.getvalue()


@contextmanager
def figure(title: str, height: float, path: Target) -> Iterator[Any]:
    """Is saved at the end of the block."""
    try:
        from matplotlib import rc_context
        from matplotlib.figure import Figure
    except ImportError:
        raise BackendError("pictures need matplotlib; install accel-emu's extra `plot`") from None
    with rc_context(_STYLE):
        made = Figure(figsize=(10, height), dpi=110, layout="constrained")
        made.suptitle("\n".join(textwrap.fill(printable(x), 115) for x in title.split("\n")))
        vars(made)["_repr_png_"] = partial(_png, made)
        yield made
        try:
            if path is not None:
                made.savefig(path)
        except (OSError, ValueError) as error:
            raise ArgumentError(f"cannot write {path}: {error}") from None
