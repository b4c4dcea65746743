"""The names of the device programs that serving needs."""

from typing import NamedTuple

from compiler.engine.sampling.programs import SamplerKey
from compiler.state.rows import Bucket


class MultiStep(NamedTuple):
    """Multi-step decode: several forward passes in one launch, each with its sampling."""

    bucket: Bucket
    top_p: bool
    prefiltered: bool = False
    """Greedy, through the head's pre-filter."""


class PromptStep(NamedTuple):
    """A forward pass that also gives the log-probability of the successor of each of its tokens."""

    bucket: Bucket


class SegmentStep(NamedTuple):
    """One of the segments of a forward pass."""

    bucket: Bucket
    segment: int


type Key = Bucket | MultiStep | PromptStep | SegmentStep | SamplerKey | str
"""Names a program. A bucket stands for its whole forward pass."""


def bucket_of(key: Key) -> Bucket | None:
    """None for a program without a forward pass."""
    if isinstance(key, MultiStep | PromptStep | SegmentStep):
        return key.bucket
    return key if isinstance(key, Bucket) else None


def name_of(key: Key) -> str:
    """As profiles show it."""
    match key:
        case Bucket(decode=True):
            return f"decode_{key.rows}"
        case Bucket(every_logit=True):
            return f"score_{key.rows}x{key.tokens}"
        case Bucket():
            return f"prefill_{key.rows}x{key.tokens}"
        case SegmentStep(bucket, segment):
            return f"{name_of(bucket)}_segment_{segment}"
        case PromptStep(bucket):
            return f"prompt_logprobs_{bucket.rows}x{bucket.tokens}"
        case MultiStep(bucket, prefiltered=True):
            return f"multi_step_{bucket.rows}_prefiltered"
        case MultiStep(bucket, top_p):
            return f"multi_step_{bucket.rows}_top_p" if top_p else f"multi_step_{bucket.rows}"
        case SamplerKey(name, rows):
            return name if rows is None else f"{name}_{rows}"
        case _:
            return key
