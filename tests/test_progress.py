import time
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
from rich.progress import Progress

from compiler import progress


@pytest.mark.parametrize(("seconds", "terminal", "shown"), [(0.4, True, False), (9, True, True), (9, False, False)])
def test_a_bar_appears_for_long_work_on_a_terminal_with_all_that_is_done(seconds, terminal, shown, monkeypatch, capsys):
    clock = iter([0, 0.1, seconds, seconds])
    monkeypatch.setattr(progress, "time", types.SimpleNamespace(monotonic=lambda: next(clock)))
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(terminal)))
    monkeypatch.setenv("TERM", "xterm")
    with progress.progress("Working", 10) as advance:
        for amount in 3, 2, 2:
            advance(amount)
    written = capsys.readouterr().err
    assert ("50%" in written and "70%" in written) if shown else written == ""


def test_threads_share_one_bar(monkeypatch):
    bars = []

    def slowly(**options):
        time.sleep(0.05)
        bars.append(Progress(**options))
        return bars[-1]

    monkeypatch.setattr(progress, "Progress", slowly)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", -1)
    with progress.progress("Working", 8) as advance, ThreadPoolExecutor(8) as pool:
        list(pool.map(advance, [1] * 8))
    assert [bar.tasks[0].completed for bar in bars] == [8]
