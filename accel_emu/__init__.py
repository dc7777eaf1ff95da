"""An emulator of a multi-chip tensor accelerator, on an NVIDIA GPU or on the CPU."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from accel_emu import cube as cube
    from accel_emu import workloads as workloads
    from accel_emu.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        """Loads on first use, since pytest imports this package in every run, for its plugin."""
        if name in ("cube", "workloads"):
            return importlib.import_module(f"{__name__}.{name}")
        # Tools probe for private names, and `from . import x` for modules.
        is_public = name == "__all__" or not name.startswith("_")
        if is_public and not importlib.util.find_spec(f"{__name__}.{name}"):
            api = importlib.import_module(f"{__name__}.api")
            globals().update({each: getattr(api, each) for each in api.__all__})
            globals()["__all__"] = [*api.__all__, "workloads"]
        if name not in globals():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), "cube"]
