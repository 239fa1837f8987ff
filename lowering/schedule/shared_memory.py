"""Gives each shared buffer an offset. Where space is short, buffers take turns in it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from torch_tilescale.lowering.errors import ResourceError
from torch_tilescale.lowering.launch import SharedBlock
from torch_tilescale.lowering.machine import Machine
from torch_tilescale.lowering.schedule.lifetimes import lifetimes
from torch_tilescale.lowering.schedule.plan import Plan, Side, flatten
from torch_tilescale.lowering.sizes import ceildiv

BARRIER_BYTES = 8
# A warp stages 16 rows of 128 bytes at a time.
STAGING_SLOT_BYTES = 2048
_WIDEST_ALIGNMENT = 1024


def staging_name(role: str) -> str:
    return f"{role}.staging"


def barrier_name(pipeline: str, full: bool) -> str:
    return f"{pipeline}.{'full' if full else 'empty'}"


@dataclass(frozen=True)
class _Tenant:
    """`live` is a range of positions in `role`'s steps. With no role, it is live throughout."""

    name: str
    copies: int
    bytes: int
    role: str | None = None
    live: tuple[float, float] = (-math.inf, math.inf)

    @property
    def size(self) -> int:
        return self.copies * self.bytes

    @property
    def alignment(self) -> int:
        return math.gcd(self.bytes, _WIDEST_ALIGNMENT)

    def can_share_with(self, other: "_Tenant") -> bool:
        apart = self.live[1] < other.live[0] or other.live[1] < self.live[0]
        return self.role is not None and self.role == other.role and apart


def plan_shared(
    plan: Plan, staged_stores: Mapping[str, set[str]], machine: Machine
) -> tuple[SharedBlock, ...]:
    """`staged_stores` lists, for each role, the operations that store through its staging buffer."""
    tenants = sorted(_tenants(plan, staged_stores), key=lambda t: (-t.alignment, -t.size, t.name))
    # Sharing costs barriers, so it is the second resort.
    for sharing in (False, True):
        placed: list[tuple[_Tenant, int]] = []
        for tenant in tenants:
            taken = [
                (at, at + t.size) for t, at in placed if not (sharing and t.can_share_with(tenant))
            ]
            starts = sorted(
                ceildiv(end, tenant.alignment) * tenant.alignment for _, end in [(0, 0), *taken]
            )
            free = (s for s in starts if all(s + tenant.size <= lo or hi <= s for lo, hi in taken))
            placed.append((tenant, next(free)))
        total = max((at + tenant.size for tenant, at in placed), default=0)
        if total <= machine.shared_bytes:
            return tuple(SharedBlock(tenant.name, at, tenant.size) for tenant, at in placed)
    rows = [f"  {t.name}: {t.copies} x {t.bytes:,} bytes = {t.size:,}" for t in tenants]
    raise ResourceError(
        f"The kernel needs {total:,} bytes of shared memory; an {machine.name} block has "
        f"{machine.shared_bytes:,}.",
        *(plan.outline.storage[t.name].where for t in tenants if t.name in plan.outline.storage),
        details="\n".join(rows) + "\n\nUse shallower pipelines or smaller tiles.",
    )


def _tenants(plan: Plan, staged_stores: Mapping[str, set[str]]) -> list[_Tenant]:
    schedule, storage = plan.schedule, plan.outline.storage
    live = {role: lifetimes(steps) for role, steps in plan.steps.items()}
    tenants = []
    for name, pipeline in plan.pipelines.items():
        tenants += [
            _Tenant(barrier_name(name, full), pipeline.depth, BARRIER_BYTES)
            for full in (True, False)
        ]
        # A ring is free once its consumer is done, unless the next tile's loads are already coming.
        consumer = plan.role_of[Side(name, produces=False)].name
        steps = list(flatten(plan.steps[consumer]))
        outermost = [
            step
            for step in plan.steps[consumer]
            if any(getattr(s.entry, "pipeline", None) == name for s in flatten([step]))
        ]
        last = steps.index([*flatten(outermost)][-1])
        owner = None if schedule.grid.persistent else consumer
        tenants += [
            _Tenant(b, pipeline.depth, storage[b].bytes, owner, (-math.inf, last))
            for b in pipeline.buffers
        ]
    seen = set(plan.pipeline_of)
    for name, role in plan.roles.items():
        for buffer, span in live[name].items():
            if storage[buffer].space == "shared" and buffer not in seen:
                seen.add(buffer)
                owner = name if role.teams == 1 else None
                tenants.append(_Tenant(buffer, role.teams, storage[buffer].bytes, owner, span))
        if staged_stores[name]:
            # TMA reads it behind the threads' backs, so it stays live from its first use on.
            steps = list(flatten(plan.steps[name]))
            first = next(
                s
                for s in plan.steps[name]
                if s.node and staged_stores[name] & {n.id for n in s.node.walk()}
            )
            owner = None if schedule.grid.persistent else name
            slots = role.warps * schedule.store_depth
            tenants.append(
                _Tenant(
                    staging_name(name),
                    slots,
                    STAGING_SLOT_BYTES,
                    owner,
                    (steps.index(first), math.inf),
                )
            )
    return tenants
