"""What programs that were written for OpenAI's own service rely on."""

import openai
import pytest

from compiler.frontend.chat import render_chat
from tests.server.serving import user


def test_a_prompt_that_is_too_long_has_its_code(client):
    for create, body in [
        (client.chat.completions.create, {"messages": user("x" * 700)}),
        (client.completions.create, {"prompt": ["x", "x" * 700]}),
    ]:
        with pytest.raises(openai.BadRequestError, match="the context is 640") as caught:
            create(model="tiny", **body)
        assert caught.value.code == "context_length_exceeded"


@pytest.mark.slow
def test_a_top_p_of_zero_is_greedy(client):
    def text(**settings):
        return client.completions.create(model="tiny", prompt="Hi", **settings).choices[0].text

    assert text(top_p=0, temperature=1) == text(temperature=0)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"messages": user(5)}, "message 0 must have text or a list of parts"),
        ({"messages": user({"text": "Hi"})}, "message 0 must have text or a list of parts"),
        ({"messages": [{"role": "assistant", "content": "", "function_call": {"name": "f"}}]}, "has `function_call`"),
        ({"messages": user("Hi"), "tools": [{"type": "custom", "custom": {"name": "f"}}]}, "only functions"),
    ],
)
def test_what_a_template_would_drop_or_garble_is_refused(server, body, message):
    for path in "/v1/chat/completions", "/tokenize":
        status, text = server.ask(path, body)
        assert (status, message in text) == (400, True)


def test_a_role_that_the_template_leaves_out(server, model, monkeypatch):
    messages = [*user("Hi"), {"role": "usr", "content": "there"}]
    assert server.ask("/tokenize", {"messages": messages})[0] == 200  # This template writes any role.
    template = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    monkeypatch.setitem(model._tokenizer.chat_templates, "default", template)
    status, text = server.ask("/v1/chat/completions", {"messages": messages})
    assert (status, "message 1 has the role 'usr'" in text) == (400, True)
    with pytest.warns(UserWarning, match="leaves out messages with the role 'usr'"):
        render_chat(model._tokenizer, messages, {})
