"""The bounded set of step shapes."""

from compiler.state.rows import Bucket

_FEW_ROWS = 8
_COSTLY_PADDING = 384  # From this many tokens on, projecting the padding takes much of a step.
_MOST_SCORED_TOKENS = 128  # Their logits can take a megabyte each.
_LEAST_PROMPT_LOGPROB_TOKENS = 256


class Buckets:
    """Rows double and tokens grow by fours, with more sizes among the large. Padding reaches no attention or expert."""

    def __init__(self, sequences: int, step_tokens: int) -> None:
        few = min(_FEW_ROWS, sequences)
        decode_rows = {1, *_sizes(_FEW_ROWS, sequences, factor=2), *_between(sequences, shares=[3 / 4])}
        shapes = {Bucket(rows, rows, decode=True) for rows in decode_rows}
        for size in _between(step_tokens, shares=[1 / 8, 3 / 16, 3 / 8, 3 / 4]):
            shapes.add(Bucket(few, size, decode=False))
        for size in _sizes(64, step_tokens, factor=4) | _between(step_tokens, shares=[1 / 2]):
            shapes.add(Bucket(few, size, decode=False))  # Every row costs logits and a draw, even an empty one.
            if size >= min(2 * sequences, step_tokens):
                shapes.add(Bucket(sequences, size, decode=False))
        self.sampling = sorted(shapes, key=lambda bucket: (bucket.tokens, not bucket.decode, bucket.rows))
        self.scoring = Bucket(1, min(step_tokens, _MOST_SCORED_TOKENS), decode=False, every_logit=True)
        tokens = min(step_tokens, max(2 * sequences, _LEAST_PROMPT_LOGPROB_TOKENS))
        self.prompt_logprobs = Bucket(sequences, tokens, decode=False, every_logit=True)
        """It has room for a chunk of a prompt beside every other sequence's next token."""

    def smallest(self, rows: int, tokens: int) -> Bucket:
        """The cheapest bucket for a step in which every row has a token."""
        fitting = (bucket for bucket in self.sampling if bucket.rows >= rows and bucket.tokens >= tokens)
        return next(bucket for bucket in fitting if bucket.decode == (tokens == rows))


def _between(largest: int, shares: list[float]) -> set[int]:
    """With the default options, one more row or token then costs about a fifth more time at most."""
    sizes = (int(largest * share) for share in shares)
    return {size for size in sizes if size >= _COSTLY_PADDING}


def _sizes(size: int, largest: int, factor: int) -> set[int]:
    sizes = {largest}
    while size < largest:
        sizes.add(size)
        size *= factor
    return sizes
