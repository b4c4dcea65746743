"""Batches for callers who run `step` themselves. With no scheduler, each row owns a fixed share of every pool."""

from collections.abc import Sequence

from compiler.errors import RequestError
from compiler.kv.batch import Batch, make_batch
from compiler.kv.plan import CachePlan, pages_for
from compiler.kv.rows import Bucket, PageMapping, Row
from compiler.token_ids import as_token_ids, is_integer


def manual_batch(chunks: Sequence[Sequence[int]], starts: Sequence[int] | None, plan: CachePlan, vocab: int) -> Batch:
    if not 0 < len(chunks) <= plan.sequences:
        raise RequestError(f"a batch has 1 to max_sequences={plan.sequences} rows, not {len(chunks)}")
    starts = [0] * len(chunks) if starts is None else starts
    if len(starts) != len(chunks) or not all(is_integer(start) and start >= 0 for start in starts):
        raise RequestError(f"starts must have a position of 0 or more for each of {len(chunks)} rows, not {starts!r}")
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
    for group, (pages, window) in enumerate(zip(plan.pages, (None, *plan.windows), strict=True)):
        share, oldest = pages // rows, max(row.start - window + 1, 0) // size if window else 0
        if (needed := pages_for(end, size) - oldest) > share:
            remedy = "feed it in shorter chunks, or raise step_tokens" if window else "raise kv_pages"
            raise RequestError(
                f"row {row.sequence} needs {needed} pages, but each of {rows} rows has {share}; {remedy}"
            )
        mappings += [
            PageMapping(plan.table(group, row.sequence), entry, row.sequence * share + entry % share)
            for entry in range(pages_for(row.start, size), pages_for(end, size))
        ]
    return mappings
