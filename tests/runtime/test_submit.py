"""`submit` and its `Request`, from threads and tasks. Token `n` reads as `<n>`."""

import asyncio
import contextlib
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest

import compiler
from compiler import RequestError
from compiler.engine import group, scheduler
from compiler.engine.messages import Output
from tests.runtime.checks import assert_exact, assert_idle, give_tokenizer, greedy, random_tokens, spelled


@pytest.fixture(autouse=True)
def with_text(model, monkeypatch):
    give_tokenizer(model, monkeypatch)


@contextlib.contextmanager
def paused_after(model, steps):
    """The engine launches that many steps, and the next when the block ends."""
    runner = model._engine.runner
    run = runner.run
    allowed = iter(range(steps))
    resume = threading.Event()

    def gated(*arguments):
        if next(allowed, None) is None:
            resume.wait()
        return run(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner, "run", gated)
        try:
            yield
        finally:
            resume.set()


def assert_pieces_make(pieces, done):
    assert [token for piece in pieces for token in piece.tokens] == done.tokens
    assert [logprob for piece in pieces for logprob in piece.logprobs] == done.logprobs
    assert "".join(piece.text for piece in pieces) == done.text
    assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + [done.finish_reason]


async def read(request):
    return [piece async for piece in request]


def test_it_returns_before_any_step_and_a_timeout_leaves_it_running(model, unpaged):
    prompt = random_tokens(400, 9)
    with paused_after(model, 0):
        request = model.submit(prompt, greedy(6))
        with pytest.raises(TimeoutError):
            request.result(timeout=0.01)
        assert not request.done()
    done = request.result()
    assert request.done() and request.prompt == prompt
    assert (done.text, done.finish_reason, done.prompt_tokens) == (spelled(done.tokens), "length", 9)
    assert_exact(unpaged, prompt, done)


@pytest.mark.parametrize("stop", [None, "never"])
def test_every_reader_gets_the_whole_reply(model, stop):
    async def from_tasks(request):
        return await asyncio.gather(read(request), read(request), request)

    request = model.submit(random_tokens(401, 9), greedy(30, stop=stop, top_logprobs=2))
    with ThreadPoolExecutor(3) as pool:
        from_threads = [pool.submit(list, request) for _ in range(2)]
        *readers, awaited = pool.submit(asyncio.run, from_tasks(request)).result()
    late = list(request)
    assert len(late) == 1
    assert awaited == request.result()
    for pieces in (*readers, *(each.result() for each in from_threads), late):
        assert_pieces_make(pieces, awaited)
        assert [top for piece in pieces for top in piece.top_logprobs] == awaited.top_logprobs


def test_a_stream_has_a_piece_for_each_token(model):
    pieces = list(model.stream([1, 2], greedy(9)))
    assert [len(piece.tokens) for piece in pieces] == [1] * 9
    assert_pieces_make(pieces, model.generate([[1, 2]], greedy(9))[0])


@pytest.mark.parametrize("stop", [None, "never"])
def test_cancelling_keeps_what_has_come_and_touches_no_other_request(model, unpaged, stop):
    with paused_after(model, 4):
        request, neighbour = model.submit([3], greedy(140, stop=stop)), model.submit([4], greedy(20))
        pieces = iter(request)
        first = next(pieces)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(request.cancel).result()
    done = request.result()
    assert done.finish_reason == "cancelled" and 0 < len(done.tokens) < 140
    assert_pieces_make([first, *pieces], done)
    assert len(neighbour.result().tokens) == 20
    assert_exact(unpaged, [4], neighbour.result())
    neighbour.cancel()
    assert neighbour.result().finish_reason == "length"
    assert_idle(model)


@pytest.mark.parametrize("waiter", [read, asyncio.ensure_future], ids=["async for", "await"])
def test_cancelling_a_task_cancels_its_request(model, waiter):
    async def give_up(request):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(waiter(request), 0.01)

    with paused_after(model, 1):
        request = model.submit([3], greedy(140))
        asyncio.run(give_up(request))
    assert request.result().finish_reason == "cancelled"
    assert_idle(model)


def test_more_streams_than_wake_ups_all_finish(model, monkeypatch):
    async def read_all():
        requests = [model.submit([seed], greedy(12)) for seed in range(9)]
        return zip(await asyncio.gather(*map(read, requests)), requests, strict=True)

    monkeypatch.setattr(group, "WAKE_UPS_PER_STEP", 1)
    for pieces, request in asyncio.run(read_all()):
        assert request.done()
        assert_pieces_make(pieces, request.result())


def test_many_streams_get_their_tokens_in_turns_but_the_first_at_once(model, unpaged, monkeypatch):
    monkeypatch.setattr(scheduler, "OUTPUTS_PER_STEP", 1)
    with paused_after(model, 0):
        requests = [model.submit([seed], greedy(24)) for seed in range(3)]
    for request in requests:
        assert_exact(unpaged, request.prompt, request.result())
        sizes = [len(output.tokens) for output in request._group.outputs]
        assert (sizes[0], max(sizes), sum(sizes)) == (1, 3, 24)


def test_readers_take_turns_but_a_first_token_never_waits(monkeypatch):
    monkeypatch.setattr(group, "WAKE_UPS_PER_STEP", 2)
    dispatcher = group.Dispatcher()
    groups = [group.RequestGroup([]) for _ in range(5)]
    steps = []
    with contextlib.ExitStack() as stack:
        for index, each in enumerate(groups):
            stack.enter_context(each.listening(lambda index=index: steps[-1].append(index), streamed=True))
        for _ in range(4):
            steps.append([])
            for each in groups:
                dispatcher.put(each, Output(0, [1], [0.0], None))
            dispatcher.wake_readers()
    assert steps == [[0, 1, 2, 3, 4], [0, 1], [2, 3], [4, 0]]


def test_stats_count_running_and_waiting_requests(model):
    with paused_after(model, 3):
        stream = model.submit([1], greedy(9))
        next(iter(stream))
        assert (model.stats()["running"], model.stats()["waiting"]) == (1, 0)
    stream.result()
    assert (model.stats()["running"], model.stats()["waiting"]) == (0, 0)


def test_closing_frees_the_device_and_fails_what_is_unfinished(windowed):
    def live_bytes():
        return sum(array.nbytes for array in jax.live_arrays())

    before = live_bytes()
    with compiler.compile(*windowed, kernels="xla", kv_pages=16, max_sequences=1, step_tokens=8) as model:
        weight = weakref.ref(next(iter(model.weights.values())))
        assert live_bytes() > before
        requests = [model.submit([1], greedy(150)) for _ in range(3)]
    assert weight() is None and live_bytes() <= before
    with pytest.raises(RequestError, match="the model has been closed"):
        requests[-1].result()
    for call in (lambda: model.submit([1]), lambda: model.generate([[1]]), lambda: model.logits([1]), model.warm_up):
        with pytest.raises(RequestError, match="the model has been closed"):
            call()
    model.close()
