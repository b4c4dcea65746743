"""A step's work as arrays, and the addresses that the device works out from them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from compiler.state.plan import CachePlan
from compiler.state.rows import Bucket, PageMapping, Row

_NO_TABLE = np.iinfo(np.int32).max


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Batch:
    tokens: jax.Array | np.ndarray
    """The rows' tokens, end to end. In decode each row has one place, even if it is empty."""
    rows: jax.Array | np.ndarray
    """`[8, rows]`: first token, token count, start, sequence, origin, shared tokens, source and target."""
    mappings: jax.Array | np.ndarray
    bucket: Bucket = field(metadata={"static": True})

    @property
    def sequences(self) -> jax.Array | np.ndarray:
        return self.rows[3]


def mapping_room(bucket: Bucket, plan: CachePlan) -> int:
    """As many table entries as the bucket's own tokens can need."""
    return len(plan.pages) * (bucket.rows + bucket.tokens // plan.page_size)


def make_batch(rows: Sequence[Row], mappings: Sequence[PageMapping], bucket: Bucket, plan: CachePlan) -> Batch:
    tokens = np.zeros(bucket.tokens, np.int32)
    fields = np.zeros((8, bucket.rows), np.int32)
    if rows:
        sequences, starts, chunks, origins, shared, sources, targets = zip(*rows, strict=True)
        counts = list(map(len, chunks))
        if bucket.decode and not all(counts):
            chunks = tuple(chunk or [0] for chunk in chunks)
        *firsts, total = itertools.accumulate(map(len, chunks), initial=0)
        tokens[:total] = list(itertools.chain.from_iterable(chunks))
        fields[:, : len(rows)] = firsts, counts, starts, sequences, origins, shared, sources, targets
    return Batch(tokens, fields, pad_mappings(mappings, mapping_room(bucket, plan)), bucket)


def pad_mappings(mappings: Sequence[PageMapping], room: int) -> np.ndarray:
    padded = np.full((room, 3), _NO_TABLE, np.int32)
    entries = np.fromiter(itertools.chain.from_iterable(mappings), np.int32)  # Quicker than `np.array`.
    padded[: len(mappings)] = entries.reshape(-1, 3)
    return padded


def advance(batch: Batch, steps: jax.Array, going: jax.Array) -> Batch:
    """A decode batch `steps` later. Rows that are no longer `going` become padding."""
    first, count, start, sequence, origin, shared, source, target = jnp.asarray(batch.rows)
    count = jnp.where(going, count, 0)
    source = jnp.where(steps > 0, target, source)
    return replace(batch, rows=jnp.stack([first, count, start + steps, sequence, origin, shared, source, target]))


def last_of_each_row(batch: Batch) -> Batch:
    """The decode batch that has only each row's last token."""
    _, count, start, *others = jnp.asarray(batch.rows)
    size = batch.bucket.rows
    rows = jnp.stack([jnp.arange(size), jnp.minimum(count, 1), start + count - 1, *others])
    tokens = jnp.asarray(batch.tokens)[last_tokens(batch)]
    return replace(batch, tokens=tokens, rows=rows, bucket=Bucket(size, size, decode=True))


def pad_tokens(batch: Batch, multiple: int) -> Batch:
    return replace(batch, tokens=jnp.pad(batch.tokens, (0, -len(batch.tokens) % multiple)))


class Addresses(NamedTuple):
    """Where a step's tokens stand. The tuples have an entry for each cache group."""

    positions: jax.Array
    live: jax.Array
    """False for padding."""
    rows: tuple[jax.Array, ...]
    """As paged attention takes them."""
    slots: tuple[jax.Array, ...]
    """As the KV write takes them."""
    recurrent_rows: jax.Array


def owners(batch: Batch) -> tuple[jax.Array, jax.Array]:
    """Each token's row, and whether it has one."""
    first, count = jnp.asarray(batch.rows[:2])
    token = jnp.arange(len(batch.tokens))
    owned = (token[:, None] >= first) & (token[:, None] < first + count)
    row = jnp.where(owned, jnp.arange(batch.bucket.rows), -1).max(1)
    return jnp.maximum(row, 0), row >= 0


def last_tokens(batch: Batch) -> jax.Array:
    """The index of each row's last token."""
    first, count = jnp.asarray(batch.rows[:2])
    return jnp.maximum(first + count - 1, 0)


def locate(batch: Batch, tables: jax.Array, plan: CachePlan) -> Addresses:
    first, count, start, sequence, origin, shared, source, target = jnp.asarray(batch.rows)
    token = jnp.arange(len(batch.tokens))
    row, live = owners(batch)
    positions = jnp.where(live, (start - first)[row] + token, 0)
    rows = []
    slots = []
    for group in range(len(plan.pages)):
        if group == 0:
            skipped = jnp.zeros_like(origin)
            written = live & (positions >= shared[row])
        else:
            # A sliding window counts from its origin, so the kernel never looks for the history that a replay lacks.
            skipped = origin
            written = live
        table = plan.table(group, 0) + sequence
        length = jnp.where(count > 0, start + count - skipped, 0)
        rows.append(jnp.stack([first, count, length, table], axis=1))
        entry, offset = jnp.divmod(positions - skipped[row], plan.page_size)
        slots.append(jnp.where(written, tables[table[row], entry] * plan.page_size + offset, -1))
    recurrent_rows = jnp.stack([first, count, start, source, target], axis=1)
    return Addresses(positions, live, tuple(rows), tuple(slots), recurrent_rows)
