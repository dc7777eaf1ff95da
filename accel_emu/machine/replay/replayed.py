"""A function that keeps a recording for each kind of call."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from accel_emu.errors import ArgumentError, user_site
from accel_emu.machine import readback
from accel_emu.machine.machine import Machine
from accel_emu.machine.replay import arguments
from accel_emu.machine.replay.recording import Call, Recording
from accel_emu.machine.storage import Storage
from accel_emu.machine.tensor import OnDevice

_MOST_KINDS, _MOST_OF_A_KIND = 64, 64


def _kind_of(tensors: list[OnDevice], storages: dict[Storage, int]) -> tuple[Any, ...]:
    """All about the tensors that decides which commands an operation issues."""
    views = [
        (type(each), storages[ref.storage], ref.shape, ref.windowed, ref.revealed_by)
        for each in tensors
        for ref in [each._ref]
    ]
    buffers: dict[object, int] = {}
    held = [
        (s.dtype, s.shape, s.placement, s.borrowed, s.exported, s.has_padding, s.is_masked,
         buffers.setdefault(s.buffer, len(buffers)))
        for s in storages
    ]  # fmt: skip
    return (*views, *held)


class Replayed:
    def __init__(self, body: Callable[..., Any], run: Callable[..., Any]) -> None:
        """`run` takes the context, and then the body's own arguments."""
        self._body, self._run = body, run
        self._captured: list[Callable[[], Any]] | None = None

    def _eagerly(self, machine: Machine, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
        with readback.forbidden(self._body.__name__):
            return self._run(machine, *given, **named)

    def __call__(self, machine: Machine, /, *given: Any, **named: Any) -> Any:
        tensors, numbers = list[OnDevice](), list[int]()
        rest, passed = arguments.flatten((given, named), tensors, numbers), len(tensors)
        if self._captured is None:
            self._captured = arguments.captured(self._body)
        for read in self._captured:
            arguments.flatten(read(), tensors, [])
        storages: dict[Storage, int] = {}
        for tensor in tensors:
            storages.setdefault(tensor._ref.storage, len(storages))
        if readback.is_forbidden() or any(each.machine is not machine for each in storages):
            return self._eagerly(machine, given, named)  # inside another recording, or an error
        fixed = [tensor._ref.start for tensor in tensors[passed:]]
        recordings = self._recordings(machine, (rest, *fixed, *_kind_of(tensors, storages)))
        call = Call(machine, tensors, [*storages], numbers, user_site())
        for recording in recordings:
            if (values := recording.admits(call)) is not None:
                if recording.is_replayable and recording.fits(call):
                    return recording.replay(call, values)
                return self._eagerly(machine, given, named)

        def body(views: list[OnDevice], symbols: list[int]) -> Any:
            return self._eagerly(
                machine, *arguments.rebuild(rest, machine, iter(views), iter(symbols))
            )

        for storage in storages:
            if not storage.borrowed:
                storage.release_borrowers(call.storages)
        result = (recording := Recording(call)).record(call, body)
        recordings[:] = [recording, *recordings[: _MOST_OF_A_KIND - 1]]
        return result

    def _recordings(self, machine: Machine, kind: tuple[Any, ...]) -> list[Recording]:
        known: OrderedDict[Any, list[Recording]] = machine.recordings.setdefault(
            self, OrderedDict()
        )
        try:
            recordings = known.setdefault((machine.geometry, kind), [])
        except TypeError as error:
            raise ArgumentError(
                f"{self._body.__name__} is replayed, so it takes tensors, integers, constants, and "
                f"tuples, lists and dicts of them ({error})"
            ) from None
        if len(known) > _MOST_KINDS:
            known.popitem(last=False)
        return recordings
