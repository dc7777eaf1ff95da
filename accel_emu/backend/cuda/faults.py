"""Bad index values that the GPU finds after the host has moved on."""

import itertools
from collections.abc import Callable

import numpy as np

from accel_emu.backend.base import Buffer, Fault, FaultLog
from accel_emu.backend.cuda.device import Device

_MOST_UNCHECKED = 4096  # gathers and scatters whose verdict the host has yet to read


class DeviceFaults(FaultLog):
    """The host's side of `Faults` in rows.cuh."""

    def __init__(self, device: Device, zeros: Callable[[int], Buffer]) -> None:
        self._device, self._zeros = device, zeros
        self._operations = itertools.count(1)
        self._unchecked: dict[int, Fault] = {}
        self._record: Buffer | None = None

    def expect(self, fault: Fault | None) -> tuple[int, int]:
        """The record's address, and a number for an operation. None if the host has checked it."""
        if len(self._unchecked) >= _MOST_UNCHECKED:
            self.raise_first()
        self._record = self._record or self._zeros(3)
        operation = next(self._operations)
        if fault:
            self._unchecked[operation] = fault
        return self._record.pointer, operation

    def raise_first(self) -> None:
        unchecked, self._unchecked = self._unchecked, {}
        if unchecked and self._record:
            operation, _, value = self._device.download(self._record).view(np.int64).tolist()
            if operation:
                self._record = None
                raise unchecked[operation](value)
