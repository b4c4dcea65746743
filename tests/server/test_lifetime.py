"""Requests that do not end well, and the server's own end."""

import json
import signal
import threading

import openai
import pytest

from tests.server.serving import JSON, server_process, wait_until

TEXT = "/v1/completions"
LONG = {"prompt": "Hi", "max_tokens": 600, "ignore_eos": True}


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels_running_and_waiting_choices(serving, steps, stream):
    with serving() as server:
        connection = server.begin(TEXT, LONG | {"n": 3, "stream": stream})
        wait_until(lambda: server.metric("waiting") == 3)
        steps.release(3)
        wait_until(lambda: server.metric("pages_in_use") > 0)
        connection.close()
        server.assert_comes_to_rest()
        assert server.metric("requests_total", path=TEXT, status="499") == 1


def test_a_slow_submit_blocks_nobody_and_a_disconnect_still_cancels_it(serving, model, steps, monkeypatch):
    entered, go_on, submit, requests = threading.Event(), threading.Event(), model.submit, []

    def slow_submit(*arguments):
        entered.set()
        go_on.wait()
        requests.append(submit(*arguments))
        return requests[-1]

    monkeypatch.setattr(model, "submit", slow_submit)
    with serving() as server:
        connection = server.begin(TEXT, LONG | {"n": 3})
        entered.wait()
        assert server.json("/health") == {"status": "ok"}
        connection.close()
        wait_until(lambda: server.metric("admitted") == 0)
        go_on.set()
        wait_until(lambda: requests and requests[0].done())
        assert [request.result().finish_reason for request in requests] == ["cancelled"]


def test_a_body_that_breaks_off(serving):
    with serving() as server:
        server.begin(TEXT, b"{", JSON | {"Content-Length": "100"}).close()
        wait_until(lambda: server.metric("requests_total", status="499") == 1)
        assert server.metric("admitted") == 0


def test_overload_is_refused_and_what_was_admitted_finishes(serving, steps):
    short = {"prompt": "Hi", "max_tokens": 3}
    with serving(capacity=4) as server:
        admitted = [server.begin(TEXT, short | {"n": 3})]
        wait_until(lambda: server.metric("waiting") == 3)
        assert server.ask(TEXT, short | {"n": 2})[0] == 429
        admitted.append(server.begin(TEXT, short))
        wait_until(lambda: server.metric("waiting") == 4)
        with pytest.raises(openai.RateLimitError) as raised:
            server.client().completions.create(model="tiny", **short)
        assert raised.value.response.headers["Retry-After"] == "1"
        assert server.ask("/health")[0] == 200
        steps.release(1000)
        assert [json.load(each.getresponse())["usage"]["completion_tokens"] for each in admitted] == [9, 3]
        server.assert_comes_to_rest()


@pytest.mark.parametrize("stream", [False, True])
def test_a_failed_step_is_reported_and_the_server_goes_on(server, client, model, monkeypatch, capsys, stream):
    def fail(*_):
        raise RuntimeError("the device \x1b[2Jis gone")

    with monkeypatch.context() as patch:
        patch.setattr(model._engine, "step", fail)
        with pytest.raises(openai.APIError, match="failed with RuntimeError") as raised:
            list(client.completions.create(model="tiny", prompt="Hi", n=2, stream=stream))
    assert raised.value.type == "server_error"
    assert "the device \\x1b[2Jis gone" in capsys.readouterr().err
    assert client.completions.create(model="tiny", prompt="Hi").usage.completion_tokens == 16
    server.assert_comes_to_rest()


@pytest.mark.slow
def test_sigterm_drains(checkpoint):
    options = "--context", 640, "--max-sequences", 1, "--step-tokens", 16, "--served-model-name", "tiny"
    with server_process(checkpoint, *options, env={"SPECJIT_API_KEY": "sesame"}) as server:
        assert server.ask("/v1/models")[0] == 401
        settings = {"n": 8, "max_tokens": 600, "stream_options": {"include_usage": True}}
        chunks = server.client("sesame").completions.create(
            model="tiny", prompt="Hi", stream=True, **settings, extra_body={"ignore_eos": True}
        )
        next(chunks)
        server.process.send_signal(signal.SIGTERM)
        assert list(chunks)[-1].usage.completion_tokens == 8 * 600
        assert (server.process.wait(), server.process.stderr.read()) == (0, "")
