"""What a profile learns of a replayed call, which is worked out only if it is asked for."""

from collections.abc import Sequence
from typing import Any

from accel_emu.layout.symbols import Ledger
from accel_emu.machine.storage import Ref, Storage
from accel_emu.machine.trace import Entry, entry_of


class Log:
    """A recording's entries, with numbers for their tenants and ledger places for their starts."""

    def __init__(self) -> None:
        self._models: list[list[Any]] = []
        self._tenants: list[Any] = []

    def note(self, work: object, refs: Sequence[Ref | None], ledger: Ledger) -> None:
        self._models.append(model := [*entry_of((), work, refs)])
        model[4::3] = map(ledger.place_of, model[4::3])

    def close(self, lasting: Sequence[Storage]) -> None:
        """The tensors that outlive the call take the first numbers."""
        named = (tenant for model in self._models for tenant in model[2::3])
        distinct = {id(each): each for each in [*(x.tenant for x in lasting), *named]}
        self._tenants, numbers = [*distinct.values()], {key: n for n, key in enumerate(distinct)}
        for model in self._models:
            model[2::3] = [numbers[id(tenant)] for tenant in model[2::3]]

    def entries(self, events: Sequence[Any], lasting: list[Any], values: list[int]) -> list[Entry]:
        """Those of one call, in which every other tensor is a new one."""
        tenants = lasting + [each and (*each,) for each in self._tenants[len(lasting) :]]
        found = []
        for event, model in zip(events, self._models, strict=False):
            entry: Entry = event, model[1]
            for at in range(2, len(model), 3):
                entry += tenants[model[at]], model[at + 1], values[model[at + 2]]
            found.append(entry)
        return found
