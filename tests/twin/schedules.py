"""A twin that runs cube kernels under random schedules. See schedules.h."""

import ctypes
import re
from pathlib import Path

from twin import Twin

HEADER = Path(__file__).with_name("schedules.h").read_text()
REWRITES = {
    r"(arguments\.map\d+\.copy<\w+, 0>.*)\n\s*#endif\n(.*deliver.*)": (
        r"schedule::start(false, [=] { \1 \2 });\n#endif"
    ),
    r"(arguments\.map\d+\.copy<\w+, 1>.*)": r"schedule::start(true, [=] { \1 });",
    r"commit_stores\(": "schedule::commit(",
    r"wait_for_stores<": "schedule::wait<",
    r"(?m)^(?=.*(\(shared \+|barriers\[))(?=\s*(const|store|if|barriers))(?!.*schedule::)": (
        "schedule::maybe_stop();"
    ),
}


class ShuffledTwin(Twin):
    """Every launch has another schedule. `reseed` says whether a block ended too soon."""

    def compile(self, source, *sizes):
        if "#define HARDWARE" not in source:
            return super().compile(source, *sizes)
        for pattern, replacement in REWRITES.items():
            source = re.sub(pattern, replacement, source)
        launch = super().compile(HEADER + source, *sizes)
        self.reseed = self.library.reseed
        self.reseed.restype = ctypes.c_bool
        self.reseed(0)
        return launch
