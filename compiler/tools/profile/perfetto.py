"""Adds a track of spec paths to a Perfetto trace, whose own kernels lose theirs inside a CUDA graph."""

import gzip
import json
from collections.abc import Iterable
from pathlib import Path

from compiler.tools.profile.trace import Event


def add_spec_track(file: Path, events: Iterable[tuple[str, Event]]) -> None:
    trace = json.loads(gzip.decompress(file.read_bytes()))
    track = {"pid": 1 + max((event.get("pid", 0) for event in trace["traceEvents"]), default=0), "tid": 0}
    trace["traceEvents"].append(track | {"ph": "M", "name": "process_name", "args": {"name": "Spec paths"}})
    trace["traceEvents"] += (
        track | {"ph": "X", "name": path, "ts": start * 1e6, "dur": seconds * 1e6, "args": {"kernel": kernel}}
        for path, (start, seconds, kernel, *_) in events
    )
    file.write_bytes(gzip.compress(json.dumps(trace).encode()))
