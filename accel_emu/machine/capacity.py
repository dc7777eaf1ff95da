"""Keeps each of the chip's memories within its size."""

import gc
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from accel_emu.errors import CapacityError, Site
from accel_emu.machine.shape import Shape


class Tenant(NamedTuple):
    nbytes: int
    site: Site
    shape: Shape


_Tenant: TypeAlias = tuple[int, Site, Shape]  # a Tenant's fields, which are cheaper to make
_Tenants: TypeAlias = "tuple[_Tenant, _Tenants] | None"  # a linked list, so that adding is O(1)


class _Span:
    """A stretch of the program's past, with the fullest moment in it."""

    __slots__ = ("holders", "nbytes", "tenants", "time")

    def __init__(self, time: int) -> None:
        self.time, self.nbytes = time, 0
        self.tenants: _Tenants = None
        self.holders = 0  # the living tensors that were last used here


class Lease:
    """A tensor's place in an on-chip memory."""

    __slots__ = ("last_use", "memory", "tenant")

    def __init__(self, memory: "SliceMemory", tenant: _Tenant) -> None:
        self.memory, self.tenant = memory, tenant
        self.last_use: _Span | None = None

    def __del__(self) -> None:
        if span := getattr(self, "last_use", None):  # Ctrl-C may have come before `__init__`
            span.holders -= 1


class SliceMemory:
    """DM or a register file, which a tensor occupies from its creation to its last use.

    The last use is known only in hindsight, so each use extends the tensor's stay over the time
    since its previous one, and that time is checked again.
    """

    def __init__(self, name: str, capacity: int) -> None:
        self.name, self.capacity = name, capacity
        self._spans = [_Span(0)]
        self._compact_at = 16
        self._lock = threading.Lock()

    def use(self, leases: Sequence[Lease], only_check: bool = False) -> None:
        """Notes that one operation needs these distinct tensors at once, if they fit."""
        latest = self._spans[-1]
        if len(leases) == 1 and leases[0].last_use is latest:
            return
        with self._lock:
            latest = self._spans[-1]
            tenants: _Tenants = None
            nbytes, stale, others = 0, [], latest.holders
            for lease in leases:
                nbytes += lease.tenant[0]
                tenants = lease.tenant, tenants
                if lease.last_use is latest:
                    others -= 1
                elif lease.last_use:
                    stale.append((lease.last_use.time, lease.tenant))
            if nbytes > self.capacity:
                raise self._overflow(nbytes, tenants)
            changes = self._extended(stale) if stale else ()
            if only_check:
                return
            for span, *fullest in changes:
                span.nbytes, span.tenants = fullest
            if others:  # otherwise no tensor needs the latest span kept apart from the present
                latest = _Span(latest.time + 1)
                self._spans.append(latest)
            if nbytes > latest.nbytes:
                latest.nbytes, latest.tenants = nbytes, tenants
            for lease in leases:
                if lease.last_use is not latest:
                    if lease.last_use:
                        lease.last_use.holders -= 1
                    lease.last_use = latest
                    latest.holders += 1
            if others and len(self._spans) > self._compact_at:
                self._compact()

    def _extended(self, stale: list[tuple[int, _Tenant]]) -> list[tuple[_Span, Any, Any]]:
        """Each span's bytes and tenants, once tensors last used at these times stay through it."""
        earliest, changes = min([time for time, _ in stale]), []
        for span in reversed(self._spans):
            if span.time <= earliest:
                break
            nbytes, tenants = span.nbytes, span.tenants
            for time, tenant in stale:
                if time < span.time:
                    nbytes, tenants = nbytes + tenant[0], (tenant, tenants)
            if nbytes > self.capacity:
                raise self._overflow(nbytes, tenants)
            changes.append((span, nbytes, tenants))
        return changes

    def _compact(self) -> None:
        """Joins each span in which no living tensor was last used to the span after it."""
        kept: list[_Span] = []
        for span in self._spans:
            if kept and not kept[-1].holders and (before := kept.pop()).nbytes > span.nbytes:
                span.nbytes, span.tenants = before.nbytes, before.tenants
            kept.append(span)
        self._spans, self._compact_at = kept, 2 * len(kept) + 16

    def _overflow(self, nbytes: int, linked: _Tenants) -> CapacityError:
        tenants = []
        while linked:
            tenant, linked = linked
            tenants.append(Tenant(*tenant))
        tenants.sort(key=lambda tenant: (-tenant.nbytes, tenant.site))
        lines = [f"  {t.nbytes:,} bytes made at {t.site}: {t.shape}" for t in tenants[:10]]
        lines += [f"  and {len(tenants) - 10} smaller ones"] * (len(tenants) > 10)
        return CapacityError(
            f"{self.name} holds {self.capacity:,} bytes a slice, but these tensors need "
            f"{nbytes:,} at once, padding included:\n" + "\n".join(lines) + "\n"
            "  each occupies it from its creation to its last use; "
            "use smaller tiles, or finish with one before making the next",
            needed=nbytes,
            capacity=self.capacity,
            tensors=tenants,
        )


class Hbm:
    """HBM, which a tensor occupies for as long as the program can reach it."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.used, self.peak = capacity, 0, 0

    def check(self, nbytes: int) -> None:
        if self.used + nbytes <= self.capacity:
            return
        if nbytes <= self.capacity:
            gc.collect()
        if self.used + nbytes > self.capacity:
            raise CapacityError(
                f"HBM holds {self.capacity:,} bytes a chip, but this tensor needs {nbytes:,} and "
                f"others use {self.used:,}; spread it over more chips, or drop other tensors",
                needed=self.used + nbytes,
                capacity=self.capacity,
            )


class HbmClaim:
    __slots__ = ("hbm", "nbytes")

    def __init__(self, hbm: Hbm, nbytes: int) -> None:
        self.hbm, self.nbytes = hbm, nbytes
        hbm.used += nbytes
        if hbm.used > hbm.peak:
            hbm.peak = hbm.used

    def __del__(self) -> None:
        if hbm := getattr(self, "hbm", None):  # as for a Lease
            hbm.used -= self.nbytes
