"""Bad requests, and calls that end badly."""

import _thread
import dataclasses
import gc
import pickle
import signal
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest

from compiler import RequestError, Sampling
from tests.runtime.checks import assert_exact, assert_idle, greedy, random_tokens


def assert_still_works(model, unpaged):
    assert_idle(model)
    prompt = random_tokens(0, 20)
    assert_exact(unpaged, prompt, model.generate([prompt], greedy(5))[0])


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([], "empty"),
        ([1, 384], "384 at index 1"),
        ([-1], "-1 at index 0"),
        ([1.0], "1.0 at index 0"),
        ([True], "True at index 0"),
        (None, "list of token ids"),
        ([1] * 161, "context is 160"),
        ([1] * 57, "pool holds 56"),
        ("Hello", "tokenizer"),
    ],
)
def test_a_bad_prompt_is_refused_before_any_work(compiled, prompt, message):
    model = compiled(kv_pages=14, prefix_cache=False)
    steps = model.stats()["steps"]
    for call in (lambda: model.generate([[1], prompt]), lambda: model.stream(prompt), lambda: model.logits(prompt)):
        with pytest.raises(RequestError, match=message):
            call()
    assert model.stats()["steps"] == steps


@pytest.mark.parametrize(
    ("field", "values"),
    {
        "max_tokens": [0, -1, 1.5, None],
        "temperature": [-0.1, np.nan, np.inf, "1"],
        "top_k": [-1, 2.5],
        "top_p": [0, 1.1, np.nan],
        "min_p": [-0.1, 1.1],
        "repetition_penalty": [0, -1, np.inf],
        "seed": [0.5, "7"],
        "stop": ["", [1], 5],
        "ignore_eos": ["yes"],
        "logprobs": [5],
        "stop_token_ids": [[-1], ["a"], list(range(1025))],
        "min_tokens": [-1, 257],
        "presence_penalty": [np.nan, "1"],
        "frequency_penalty": [np.inf],
        "logit_bias": [[1], {"1": 1}, {1: np.nan}, dict.fromkeys(range(1025), 1)],
        "top_logprobs": [-1, 21],
        "prompt_logprobs": [3],
        "skip_special_tokens": [None],
        "json_schema": [5, "", {"const": np.nan}, {"const": object()}],
        "regex": [5],
        "grammar": [b"x"],
    }.items(),
)
def test_a_bad_sampling_value_is_named(field, values):
    for value in values:
        with pytest.raises(RequestError, match=f"{field} must be"):
            Sampling(**{field: value})


def test_sampling_is_a_frozen_dataclass():
    sampling = Sampling(3, 0.5, stop=["a"])
    assert {sampling, pickle.loads(pickle.dumps(sampling))} == {Sampling(max_tokens=3, temperature=0.5, stop="a")}
    assert Sampling(**dataclasses.asdict(sampling)) == sampling
    with pytest.raises(RequestError, match="top_p must be above 0 and at most 1, not 2"):
        dataclasses.replace(sampling, top_p=2)
    with pytest.raises(dataclasses.FrozenInstanceError):
        sampling.seed = 1


def test_samplings_must_match_the_prompts(model):
    with pytest.raises(RequestError, match="2 prompts came with 1"):
        model.generate([[1], [2]], [Sampling()])
    with pytest.raises(RequestError, match=r"compiler\.Sampling"):
        model.generate([[1]], {"max_tokens": 3})


def test_prompts_come_in_many_shapes(model):
    [expected] = model.generate([[5, 6]], greedy(2))
    for prompts in ([5, 6], np.array([[5, 6]]), jnp.array([5, 6]), [(np.int64(5), 6)], iter([range(5, 7)])):
        assert [done.tokens for done in model.generate(prompts, greedy(2))] == [expected.tokens]
    assert model.generate([]) == []


@pytest.mark.parametrize("prompts", [np.array(5), jnp.array(5), 5, [{"a": "x" * 10**6}], [[10**5000]]], ids=range(5))
def test_what_is_no_list_of_prompts_is_quoted_in_a_line(model, prompts):
    with pytest.raises(RequestError) as raised:
        model.generate(prompts)
    assert len(str(raised.value)) < 250


def test_a_reply_ends_with_the_context(model):
    results = model.generate([random_tokens(1, 155), random_tokens(2, 160)], greedy(50))
    assert [(len(done.tokens), done.finish_reason) for done in results] == [(5, "length"), (0, "length")]


@pytest.mark.parametrize("closed", [True, False])
def test_an_abandoned_stream_gives_its_pages_back(model, unpaged, closed):
    stream = model.stream(random_tokens(3, 10), greedy(140))
    next(stream)
    if closed:
        stream.close()
    del stream
    gc.collect()
    assert_still_works(model, unpaged)


def test_a_stream_can_be_collected_on_the_engines_own_thread(model, unpaged):
    streams = [model.stream(random_tokens(3, 10), greedy(140))]
    next(streams[0])
    model._loop.between_steps(streams.clear)
    assert_still_works(model, unpaged)


@pytest.mark.slow
def test_a_pool_that_ends_a_reply_says_so(compiled):
    model = compiled(kv_pages=14, prefix_cache=False)
    with pytest.warns(UserWarning, match="kv_pages"):
        assert len(model.generate([[1] * 53], greedy(50))[0].tokens) == 3
    with pytest.raises(RequestError, match="no room for a reply"):
        model.generate([[1] * 56])


def test_sampling_settings_do_not_vanish_into_the_chat_template(model):
    with pytest.raises(RequestError, match="max_tokens would go to the chat template"):
        model.chat([{"role": "user", "content": "Hi"}], max_tokens=2)


@pytest.mark.slow
def test_a_thread_that_outlives_the_main_one_with_64_bit_jax(windowed):
    code = f"""if True:
        import threading, jax, compiler
        jax.config.update("jax_enable_x64", True)
        model = compiler.compile(*{tuple(map(str, windowed))}, kv_pages=8, dtype="float32", kernels="xla")
        sampling = compiler.Sampling(3, top_k=2)
        threading.Timer(0.2, lambda: print(len(model.generate([[1, 2]], sampling)[0].tokens))).start()
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "3\n"


def interfere(model, monkeypatch, trouble):
    """Cause trouble right after the third step from now is launched."""
    run = model._engine.runner.run
    steps = []

    def troubled(step, before_sampling):
        result = run(step, before_sampling)
        steps.append(step)
        if len(steps) == 3:
            trouble()
        return result

    monkeypatch.setattr(model._engine.runner, "run", troubled)


def test_ctrl_c_loses_nothing(model, unpaged, monkeypatch):
    interfere(model, monkeypatch, _thread.interrupt_main)
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # Under `nohup` or `&` it is ignored.
    try:
        with pytest.raises(KeyboardInterrupt):
            model.generate([random_tokens(seed, 10) for seed in range(200)], greedy(140))
    finally:
        signal.signal(signal.SIGINT, inherited)
    assert_still_works(model, unpaged)


def test_a_failed_step_reaches_the_caller_and_loses_nothing(model, unpaged, monkeypatch):
    def fail():
        model._engine.runner._kv.tables.delete()
        raise MemoryError("out of device memory")

    interfere(model, monkeypatch, fail)
    with pytest.raises(MemoryError, match="device memory"):
        model.generate([random_tokens(0, 20)] * 9, greedy(20))
    assert_still_works(model, unpaged)


def test_logits_and_streams_interleave(model, unpaged):
    prompt, other = random_tokens(4, 10), random_tokens(5, 70)
    stream = model.stream(prompt, greedy(100))
    tokens = list(next(stream).tokens)
    np.testing.assert_allclose(model.logits(other), unpaged.logits(other), atol=2e-4)
    tokens += [token for piece in stream for token in piece.tokens]
    assert tokens == unpaged.logprobs(prompt, tokens).argmax(1).tolist()
