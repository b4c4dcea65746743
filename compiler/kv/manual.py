"""Batches for callers who run `step` themselves. With no scheduler, each row owns a fixed part of every pool."""

from collections.abc import Sequence, Sized

from compiler.errors import RequestError
from compiler.kv.batch import Batch, make_batch
from compiler.kv.plan import CachePlan, pages_for
from compiler.kv.rows import Bucket, PageMapping, Row
from compiler.quoting import quote
from compiler.token_ids import as_token_ids, is_integer


def manual_batch(chunks: Sequence[Sequence[int]], starts: Sequence[int] | None, plan: CachePlan, vocab: int) -> Batch:
    if not isinstance(chunks, Sized):
        raise RequestError(f"a batch is a list of rows of token ids, not {quote(chunks)}")
    if not 0 < len(chunks) <= plan.sequences:
        raise RequestError(f"a batch has 1 to max_sequences={plan.sequences} rows, not {len(chunks)}")
    starts = [0] * len(chunks) if starts is None else starts
    one_each = isinstance(starts, Sized) and len(starts) == len(chunks)
    if not (one_each and all(is_integer(start) and start >= 0 for start in starts)):
        raise RequestError(
            f"starts must have a position of 0 or more for each of {len(chunks)} rows, not {quote(starts)}"
        )
    rows = [
        Row(index, int(start), as_token_ids(chunk, vocab, f"row {index}"))
        for index, (start, chunk) in enumerate(zip(starts, chunks, strict=True))
    ]
    counts = [len(row.tokens) for row in rows]
    if not any(counts):
        raise RequestError("every row of the batch is empty; give at least one token")
    decode = max(counts) == 1
    bucket = Bucket(len(rows), len(rows) if decode else sum(counts), decode)
    return make_batch(rows, [entry for row in rows for entry in _mappings(row, len(rows), plan)], bucket, plan)


def _mappings(row: Row, rows: int, plan: CachePlan) -> list[PageMapping]:
    end, size = row.start + len(row.tokens), plan.page_size
    if end > plan.context:
        raise RequestError(f"row {row.sequence} reaches {end} tokens, past the context of {plan.context}; shorten it")
    mappings = []
    for group, window in enumerate((None, *plan.windows)):
        own = _ring_share(row.sequence, group, plan) if window else _pool_share(row.sequence, rows, plan.pages[0])
        oldest = max(row.start - window + 1, 0) // size if window else 0
        if (needed := pages_for(end, size) - oldest) > len(own):
            remedy = "feed it in shorter chunks, or raise step_tokens" if window else "raise kv_pages"
            raise RequestError(f"row {row.sequence} of {rows} needs {needed} pages, but has {len(own)}; {remedy}")
        entries = range(pages_for(row.start, size), pages_for(end, size))
        mappings += [PageMapping(plan.table(group, row.sequence), entry, own[entry % len(own)]) for entry in entries]
    return mappings


def _pool_share(row: int, rows: int, pages: int) -> range:
    """Rows start at 0, 1/2, 1/4, 3/4, 1/8... of the pool, so a new row only shortens another's share at its end."""

    def start(row: int) -> int:
        return int(f"{row:032b}"[::-1], 2) * pages >> 32

    neighbours = (start(other) for other in range(rows) if (start(other), other) > (start(row), row))
    return range(start(row), min(neighbours, default=pages))


def _ring_share(row: int, group: int, plan: CachePlan) -> range:
    """A ring for every row, and room for a chunk of `step_tokens` for as many as the pool allows."""
    ring, chunk = plan.history_pages[group - 1] + 2, pages_for(plan.step_tokens, plan.page_size)
    spare = plan.pages[group] - plan.sequences * ring
    first, last = (index * ring + min(index * chunk, spare) for index in (row, row + 1))
    return range(first, last)
