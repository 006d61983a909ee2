"""Which GPU each worker gets, and how large a pool: a pure function of the host's inventory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import NamedTuple

from dask.utils import parse_bytes

from mgdense.errors import DeviceError
from mgdense.tuning import DEFAULT

Size = int | float | str
"""Bytes, a text such as "8GB", or a fraction of a GPU."""

_CONTEXT_BYTES = 1 << 30  # each worker's CUDA context and libraries live outside its pool
_LEAST_POOL = 1 << 26
_ALIGNMENT = 256


@dataclass(frozen=True)
class Card:
    """A GPU, or a MIG slice of one."""

    uuid: str
    index: int
    """As `nvidia-smi` numbers it, or the slice's parent."""
    name: str
    total: int | None
    """None where the GPU shares the host's memory."""
    free: int | None

    def __str__(self) -> str:
        return f"GPU {self.index} ({self.name}, {self.uuid})"


class Inventory(NamedTuple):
    cards: tuple[Card, ...]
    """In CUDA's order, to which the numbers in `visible` refer."""
    visible: str | None
    """`CUDA_VISIBLE_DEVICES`."""


class Assignment(NamedTuple):
    card: Card
    visible: str
    """The worker's `CUDA_VISIBLE_DEVICES`: its own UUID, and then those of its peers."""
    pool: int
    maximum_pool: int
    spill_limit: int | None


class Sizes(NamedTuple):
    """What the user asked for. None is our default."""

    pool: Size | None = None
    maximum_pool: Size | None = None
    spill_limit: Size | None = None
    oversubscribed: bool = False
    """Managed memory, of which a pool may take more than is free."""


def visible_cards(inventory: Inventory) -> list[Card]:
    cards, visible = inventory
    if visible is None:
        return list(cards)
    chosen: list[Card] = []
    for word in map(str.strip, visible.split(",")):
        named = [
            card
            for number, card in enumerate(cards)
            if word == str(number) or (len(word) > 4 and card.uuid.startswith(word))
        ]
        if word == "-1" and chosen:
            break  # CUDA's way to end the list
        if len(named) != 1:
            known = ", ".join(f"{number} or {card.uuid}" for number, card in enumerate(cards))
            raise DeviceError(
                f"CUDA_VISIBLE_DEVICES is {visible!r}, and {word!r} names "
                f"{'several GPUs' if named else 'no GPU'}; use {known}"
            )
        chosen += named
    return chosen


def assign(inventory: Inventory, n_workers: int | None, sizes: Sizes) -> list[Assignment]:
    """An assignment for each worker, by default one for each visible card."""
    cards = visible_cards(inventory)
    taken = [cards[n % len(cards)] for n in range(n_workers or len(cards))]
    sharers = Counter(taken)
    return [_assignment(card, cards, sharers[card], sizes) for card in taken]


def _assignment(card: Card, cards: Sequence[Card], sharers: int, sizes: Sizes) -> Assignment:
    total = partial(_known_memory, card, card.total)
    if sizes.pool is None:
        share = _known_memory(card, card.free) / sharers - _CONTEXT_BYTES
        pool = _aligned(max(DEFAULT.pool_share * share, _LEAST_POOL))
    else:
        pool = pool_bytes(sizes.pool, total)
    is_checked = sizes.pool is not None and not sizes.oversubscribed
    if is_checked and card.free is not None and pool * sharers > card.free:
        raise DeviceError(
            f"{card} has {card.free / 1e9:.1f} GB free, and {sharers} pool(s) of {sizes.pool!r} "
            f"take {pool * sharers / 1e9:.1f} GB; lower the pool's size, or leave that GPU out of "
            "CUDA_VISIBLE_DEVICES"
        )
    maximum = _parse_size(sizes.maximum_pool or pool, total, "rmm_maximum_pool_size")
    # dask-cuda's default is a share of the whole device, which a smaller pool never reaches.
    limit = int(DEFAULT.gpu_held_share * pool) if card.total else None
    if sizes.spill_limit not in (None, "default"):
        given = 1.0 if sizes.spill_limit == "auto" else sizes.spill_limit
        limit = _parse_size(given, total, "device_memory_limit") or None
    # UCX reaches a peer's memory directly only if it is visible. A slice has no peers.
    peers = [x for x in cards if x.uuid.startswith("GPU-") and card.uuid.startswith("GPU-")]
    visible = ",".join(dict.fromkeys(x.uuid for x in (card, *peers)))
    return Assignment(card, visible, pool, maximum, limit)


def shortages(assignments: Sequence[Assignment]) -> list[str]:
    """Describes each card that will hold the others back, since blocks are dealt out evenly."""
    largest = max(x.card.total or 0 for x in assignments)
    return [
        f"{card} is {'small' if 2 * card.total < largest else 'busy'}: {card.free / 1e9:.1f} of "
        f"its {card.total / 1e9:.1f} GB are free, so a worker's pool there is {pool / 1e9:.2f} GB"
        for card, pool in {x.card: x.pool for x in assignments}.items()
        if card.total and card.free is not None and 2 * card.free < largest
    ]


def _known_memory(card: Card, amount: int | None) -> int:
    if amount is None:
        raise DeviceError(
            f"{card} reports no memory of its own, as with unified memory; give the pool's size in "
            "bytes, such as rmm_pool_size='32GB', or use an embedded mg.Context()"
        )
    return amount


def pool_bytes(size: Size, total: Callable[[], int]) -> int:
    """`total` gives the size of the GPU."""
    if not (nbytes := _parse_size(size, total, "rmm_pool_size")):
        raise ValueError(f"rmm_pool_size must be more than 0 bytes, got {size!r}")
    return nbytes


def _parse_size(size: Size | None, total: Callable[[], int], option: str) -> int:
    try:
        number = size if isinstance(size, Integral) else float(size)  # type: ignore[arg-type]
    except (ValueError, TypeError):
        try:
            number = parse_bytes(str(size))
        except ValueError:
            number = -1
    if not 0 <= float(number) < 1 << 62:
        raise ValueError(
            f"{option} must be bytes, a size such as '8GB' or a fraction of a GPU, got {size!r}"
        )
    is_fraction = isinstance(number, float) and 0 < number <= 1
    return _aligned(float(number) * (total() if is_fraction else 1))


def _aligned(nbytes: float) -> int:
    return int(nbytes) // _ALIGNMENT * _ALIGNMENT
