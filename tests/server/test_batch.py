"""`specjit batch`: its results, its input files, and reruns."""

import contextlib
import fcntl
import json
import signal
from unittest.mock import Mock

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from compiler import Error, RequestError, Sampling
from compiler.frontend.server.batch import run_batch
from tests.server.serving import specjit, user, wait_until


def request(custom_id, prompt="Hi", **fields):
    body = {"prompt": prompt, "max_tokens": 2} | fields
    line = {"custom_id": custom_id, "method": "POST", "url": "/v1/completions", "body": body}
    return json.dumps(line, ensure_ascii=False)


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture
def target(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def run(model, tmp_path, target):
    def run_lines(lines, name="tiny"):
        source = tmp_path / "in.jsonl"
        source.write_bytes(lines if isinstance(lines, bytes) else "\n".join(lines).encode())
        run_batch(source, target, name, lambda: contextlib.nullcontext(model))
        return records(target)

    return run_lines


def test_results_come_in_the_order_of_the_input(run, model):
    chat = {"messages": user("Hi"), "max_tokens": 4}
    chat_line = {"custom_id": "b", "method": "POST", "url": "/v1/chat/completions", "body": chat | {"model": "gpt"}}
    with pytest.warns(UserWarning, match="requests for the model 'gpt' run on 'tiny'"):
        results = run([request("a", max_tokens=30), json.dumps(chat_line), json.dumps(chat), json.dumps(chat)])
    assert [(each["custom_id"], each["line"]) for each in results] == [("a", 1), ("b", 2), (None, 3), (None, 4)]
    assert {(each["response"]["status_code"], each["error"]) for each in results} == {(200, None)}
    text, *chats = (each["response"]["body"] for each in results)
    [expected] = model.generate(["Hi"], Sampling(max_tokens=30, temperature=0))
    assert Completion.model_validate(text).choices[0].text == expected.text
    expected = model.chat(user("Hi"), Sampling(max_tokens=4, temperature=0))
    assert [ChatCompletion.model_validate(each).choices[0].message.content for each in chats] == [expected.text] * 3


def test_a_bad_line_gets_an_error_in_its_place(run, capsys):
    bad = {
        '{"custom_id": "torn': "not valid JSON",
        "[1]": "must be a JSON object",
        '{"custom_id": "empty"}': "must have a body",
        '{"body": 3}': "body must be a JSON object",
        '{"url": "/v1/embeddings", "body": {}}': "url must be",
        '{"method": "GET", "body": {}}': "method='GET'",
        '{"max_tokens": 3, "body": {"prompt": "Hi"}}': "'max_tokens' is not a field",
        '{"custom_id": 1e999, "prompt": "Hi"}': "custom_id must be",
        request("first", "Again"): "line 1 has the custom_id 'first' already",
        request("hot", temperature=-1): "temperature",
        request("long", "x" * 700): "701 tokens",
        request("latin", "caf\udce9"): "not UTF-8",
    }
    first, *failed, last = run("\n".join([request("first"), *bad, request("last")]).encode(errors="surrogateescape"))
    assert first["error"] is last["error"] is None
    for result, message in zip(failed, bad.values(), strict=True):
        assert result["response"] is None
        assert message in result["error"]["message"]
    assert [result["custom_id"] for result in failed[-3:]] == ["hot", "long", "latin"]
    assert "2 done, 12 failed, 0 done earlier\nThe first failure is line 2" in capsys.readouterr().err


def test_a_failure_of_the_model_fails_the_run_and_a_rerun_mends_it(run, model, target, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Error, match="line 1 failed through no fault of its own"):
        patch.setattr(model._engine, "step", Mock(side_effect=MemoryError))
        run([request("a")])
    assert [each["error"]["code"] for each in records(target)] == ["server_error"]
    assert [each["error"] for each in run([request("a")])] == [None]


@pytest.mark.parametrize(
    ("encoding", "ending"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r"), ("utf-8", " \n\n\ufeff")]
)
def test_files_as_people_save_them(run, encoding, ending):
    prompts = ["né\u2028\x85", "上"]
    text = "".join(request(prompt, prompt, echo=True, max_tokens=0) + ending for prompt in prompts)
    results = run(text.encode(encoding))
    assert [each["response"]["body"]["choices"][0]["text"] for each in results] == prompts
    assert [each["custom_id"] for each in results] == prompts


@pytest.mark.parametrize("text", ["", f"[{request('a')}]", f"[\n{request('a')},\n{request('b')}\n]", '{\n"a": 1\n}'])
def test_a_file_that_is_not_json_lines(run, target, text):
    with pytest.raises(RequestError, match="one request on each line"):
        run([text])
    assert not target.exists()


@pytest.mark.parametrize(("kept", "padding"), [(0, b""), (4, b""), (100, b""), (9, b"\0\0\0"), (-1, b"")])
def test_a_rerun_resumes_wherever_the_file_was_cut(run, target, kept, padding):
    lines = [request(name) for name in "abcd"]
    before = run(lines)
    a, b, c, _ = target.read_bytes().splitlines(keepends=True)
    target.write_bytes(c + a + b[:kept] + padding)
    after = run(lines)
    assert [each["custom_id"] for each in after] == list("abcd")
    # A reply that is made again has a new id.
    assert [new == old for new, old in zip(after, before, strict=True)] == [True, kept == -1, True, False]


def test_a_rerun_takes_up_mended_and_added_lines(run):
    good, _ = run([request("a"), request("b", temperature=-1)])
    added, kept, mended = run([request("new"), request("a"), request("b")])
    assert kept == good | {"line": 2}
    assert added["error"] is mended["error"] is None


def test_a_finished_batch_loads_no_model(run, tmp_path, target):
    before = run([request("a")])
    run_batch(tmp_path / "in.jsonl", target, "tiny", lambda: pytest.fail("loaded"))
    assert records(target) == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out.jsonl"]


def test_an_output_of_other_work_is_left_alone(run, target):
    run([request("a")])
    saved = target.read_bytes()
    with pytest.raises(RequestError, match="answers a request that the input no longer has"):
        run([request("a", "Changed")])
    with pytest.raises(RequestError, match="is a reply of 'tiny', not 'other'"):
        run([request("a")], "other")
    with target.open() as held, pytest.raises(RequestError, match="another run is writing"):
        fcntl.flock(held, fcntl.LOCK_EX)
        run([request("a")])
    assert target.read_bytes() == saved
    for foreign in request("a"), "My notes\n", '{"id": "x", "line": 1}\n':
        target.write_text(foreign)
        with pytest.raises(RequestError, match="is not a result"):
            run([request("a")])
        assert target.read_text() == foreign


def test_results_are_written_as_they_finish_and_few_are_in_flight(run, model, target, monkeypatch):
    submit, written = model.submit, []

    def counting_submit(*arguments):
        written.append(target.read_bytes().count(b"\n"))
        return submit(*arguments)

    monkeypatch.setattr(model, "submit", counting_submit)
    assert len(run([request(str(index)) for index in range(20)])) == 20
    assert max(count - done for count, done in enumerate(written, start=1)) <= 4


@pytest.mark.slow
def test_the_command_needs_no_serve_extra_and_resumes_after_ctrl_c(run, checkpoint, tmp_path, target, capsys):
    names = [str(index) for index in range(40)]
    lines = [request(name, max_tokens=100, ignore_eos=True) for name in names]
    (source := tmp_path / "in.jsonl").write_text("\n".join(lines))
    for package in "starlette", "uvicorn", "prometheus_client":
        (tmp_path / f"{package}.py").write_text("raise ImportError")
    options = "--context", 128, "--max-sequences", 1, "--step-tokens", 16, "--served-model-name", "tiny"
    env = {"PYTHONPATH": str(tmp_path)}
    with specjit("batch", checkpoint, source, target, *options, env=env) as process:
        wait_until(lambda: process.poll() is not None or (target.exists() and target.stat().st_size))
        process.send_signal(signal.SIGINT)
        assert (process.stderr.read(), process.wait()) == ("", 130)
    before = records(target)
    after = run(lines)
    assert capsys.readouterr().err == f"{40 - len(before)} done, 0 failed, {len(before)} done earlier\n"
    assert [each["custom_id"] for each in after] == names
    assert [each for each in before if each not in after] == []
