"""Keeps each of the chip's memories within its size."""

import gc
import threading
from typing import NamedTuple, TypeAlias

from accel_emu.errors import CapacityError, Site
from accel_emu.machine.shape import Shape


class Tenant(NamedTuple):
    nbytes: int
    site: Site
    shape: Shape


_Tenants: TypeAlias = "tuple[Tenant, _Tenants] | None"  # a linked list, so that adding is O(1)


class _Span:
    """A stretch of the program's past, with the fullest moment in it."""

    __slots__ = ("holders", "nbytes", "tenants", "time")

    def __init__(self, time: int) -> None:
        self.time, self.nbytes, self.holders = time, 0, 0
        self.tenants: _Tenants = None


class Lease:
    """A tensor's place in an on-chip memory."""

    __slots__ = ("last_use", "memory", "tenant")

    def __init__(self, memory: "SliceMemory", tenant: Tenant) -> None:
        self.memory, self.tenant = memory, tenant
        self.last_use: _Span | None = None

    def __del__(self) -> None:
        if self.last_use:
            self.last_use.holders -= 1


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

    def check(self, leases: list[Lease]) -> list[tuple[_Span, int, _Tenants]]:
        """What using these tensors together, now, would make of each span."""
        changes: list[tuple[_Span, int, _Tenants]] = []
        for span in self._since(leases):
            nbytes, tenants = span.nbytes, span.tenants
            for lease in leases:
                if lease.last_use.time < span.time if lease.last_use else not changes:
                    nbytes, tenants = nbytes + lease.tenant.nbytes, (lease.tenant, tenants)
            if nbytes > self.capacity:
                raise self._overflow(nbytes, tenants)
            changes.append((span, nbytes, tenants))
        return changes

    def _since(self, leases: list[Lease]) -> list[_Span]:
        """A span for the present, then those since the earliest last use, latest first."""
        with self._lock:
            spans = [_Span(self._spans[-1].time + 1)]
            times = [lease.last_use.time for lease in leases if lease.last_use]
            earliest = min(times, default=spans[0].time)
            for span in reversed(self._spans):
                if span.time <= earliest:
                    break
                spans.append(span)
            return spans

    def use(self, leases: list[Lease], changes: list[tuple[_Span, int, _Tenants]]) -> None:
        with self._lock:
            for span, nbytes, tenants in changes:
                span.nbytes, span.tenants = nbytes, tenants
            now = changes[0][0]
            for lease in leases:
                if lease.last_use:
                    lease.last_use.holders -= 1
                lease.last_use = now
            now.holders = len(leases)
            self._spans.append(now)
            if len(self._spans) > self._compact_at:
                self._compact()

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
            tenants.append(tenant)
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
        self.capacity, self.used = capacity, 0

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
