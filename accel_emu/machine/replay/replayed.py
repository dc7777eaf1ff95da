"""A function that keeps a recording for each kind of call."""

from collections import OrderedDict
from collections.abc import Callable
from functools import cached_property
from itertools import starmap
from typing import Any

from accel_emu.errors import ArgumentError, user_site
from accel_emu.machine import readback
from accel_emu.machine.machine import Machine
from accel_emu.machine.ranks.link import Step
from accel_emu.machine.replay import arguments
from accel_emu.machine.replay.captures import Captures, is_unchanged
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


def _contents(value: Any) -> list[Any]:
    """Changes whenever a list or a dict in the value does."""
    tensors, numbers = list[OnDevice](), list[int]()
    rest = arguments.flatten(value, tensors, numbers)
    return [arguments.outline(rest), *map(id, [*tensors, *numbers, *arguments.others(rest)])]


class Replayed:
    def __init__(self, name: str, body: Callable[..., Any], run: Callable[..., Any]) -> None:
        """`run` takes the context, and then the body's own arguments."""
        self._name, self._body, self._run = name, body, run

    @cached_property
    def _captures(self) -> Captures:
        return Captures(self._body)

    def _eagerly(self, machine: Machine, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
        with readback.forbidden(self._name):
            return self._run(machine, *given, **named)

    def __call__(self, machine: Machine, /, *given: Any, **named: Any) -> Any:
        tensors, numbers = list[OnDevice](), list[int]()
        rest, passed = arguments.flatten((given, named), tensors, numbers), len(tensors)
        captured = self._captures.flatten(tensors)
        storages: dict[Storage, int] = {}
        for tensor in tensors:
            storages.setdefault(tensor._ref.storage, len(storages))
        if readback.is_forbidden() or any(each.machine is not machine for each in storages):
            return self._eagerly(machine, given, named)  # inside another recording, or an error
        fixed = [tensor._ref.start for tensor in tensors[passed:]]
        kind = rest, captured, *fixed, *_kind_of(tensors, storages)
        recordings = self._recordings(machine, kind)
        call = Call(machine, tensors, [*storages], numbers, user_site())
        admitted, values = self._choose(recordings, call)
        if admitted:
            return (
                admitted.replay(call, values)
                if values is not None
                else self._eagerly(machine, given, named)
            )
        recording, scalars = Recording(call), self._captures.scalars()
        result = self._record(recording, call, rest)
        # What the function itself changes, such as a count of its calls, is no input.
        recording.scalars = [each for each in scalars if is_unchanged(*each)]
        now = list[OnDevice]()
        if self._captures.flatten(now) != captured or [*map(id, now)] != [
            *map(id, tensors[passed:])
        ]:
            recording.give_up()
        recordings[:] = [recording, *recordings[: _MOST_OF_A_KIND - 1]]
        return result

    def _choose(self, recordings: list[Recording], call: Call) -> tuple[Recording | None, Any]:
        """One that serves a call, with its ledger's values unless the call must run in full."""
        chosen, values = None, None
        for each in recordings:
            if (
                all(starmap(is_unchanged, each.scalars))
                and (found := each.admits(call)) is not None
            ):
                chosen, values = each, found if each.is_replayable and each.fits(call) else None
                break
        if ranks := call.machine.ranks:  # whose recordings fit each other only if made together
            step = Step(f"a call of {self._name}", hash((*(x.name for x in call.storages),)))
            number = chosen.number if chosen else 0
            is_alike, refusals = ranks.link.agree(step, call.site, 2 * number, values is None)
            return chosen if is_alike else None, None if refusals else values
        return chosen, values

    def _record(self, recording: Recording, call: Call, rest: Any) -> Any:
        def body(views: list[OnDevice], symbols: list[int]) -> Any:
            copies = arguments.rebuild(rest, call.machine, iter(views), iter(symbols))
            before, result = _contents(copies), self._eagerly(call.machine, *copies)
            if _contents(copies) != before:
                raise ArgumentError(
                    f"{self._name} changes a list or a dict that it was given, which a replay "
                    "would not repeat; return the new values instead"
                )
            return result

        for storage in call.storages:
            if not storage.borrowed:
                storage.release_borrowers(call.storages)
        return recording.record(call, body)

    def _recordings(self, machine: Machine, kind: tuple[Any, ...]) -> list[Recording]:
        known: OrderedDict[Any, list[Recording]] = machine.recordings.setdefault(
            self, OrderedDict()
        )
        try:
            recordings = known.setdefault((machine.geometry, kind), [])
        except TypeError as error:
            raise ArgumentError(
                f"{self._name} is replayed, so it takes tensors, integers, constants, and "
                f"tuples, lists and dicts of them ({error})"
            ) from None
        if len(known) > _MOST_KINDS:
            known.popitem(last=False)
        return recordings
