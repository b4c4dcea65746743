"""With a strict tool the model may still answer in free text, but every call that it makes fits its schema."""

import json

import pytest

from compiler import RequestError, Sampling
from compiler.frontend.grammar import Grammars
from tests.runtime.replies import calls_of, chat_of, parse, prompt_of, tokenizer_of

SCHEMA = {"type": "object", "properties": {"days": {"type": "integer", "maximum": 5}}, "required": ["days"]}
TIDE = {"type": "function", "function": {"name": "tide", "parameters": SCHEMA, "strict": True}}
OBJECT = json.dumps({"name": "tide", "arguments": {"days": 2}})
LLAMA = OBJECT.replace("arguments", "parameters")
# A format, what its reply may start with, and a call.
CALLS = [
    ("qwen_json", "<think>Hm</think>\n\nLet me look.\n\n", f"<tool_call>\n{OBJECT}\n</tool_call>"),
    ("qwen_xml", "So: ", "<tool_call>\n<function=tide>\n<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>"),
    (
        "glm4_5",
        "\n<think>Hm</think>\n",
        "<tool_call>tide\n<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n</tool_call>",
    ),
    ("gemma4", "So: ", "<|tool_call>call:tide{days:2}<tool_call|>"),
    ("mistral", "So: ", '[TOOL_CALLS]tide[ARGS]{"days": 2}'),
    ("mistral_json", "So: ", f"[TOOL_CALLS][{OBJECT}]"),
    ("llama3", "So: ", f"<|python_tag|>{LLAMA}"),
    ("llama3", "", LLAMA),
    ("granite", "[1] says: ", f"<|tool_call|>[{OBJECT}]"),
    ("granite", "", f"[{OBJECT}]"),
    (
        "harmony",
        "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant",
        '<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{"days": 2}',
    ),
]


@pytest.mark.parametrize(
    ("family", "lead", "call", "markers_are_tokens"),
    [(*case, as_tokens) for case in CALLS for as_tokens in (True, False) if as_tokens or case[0] != "harmony"],
    ids=lambda value: str(value)[:12],
)
def test_a_chosen_call_fits_and_an_answer_stays_free(family, lead, call, markers_are_tokens):
    tokenizer = tokenizer_of(family, markers_are_tokens=markers_are_tokens)
    chat, prompt = chat_of(tokenizer, tools=[TIDE]), prompt_of(tokenizer)
    fresh = Grammars(tokenizer, 400).matcher(prompt, Sampling(), chat)

    def accepts(text):
        matcher = fresh.deep_copy()
        return matcher.consume_tokens(tokenizer.backend.encode(text).ids) and matcher.is_accepting()

    for reply in call, lead + call:
        assert accepts(reply)
        parsed = parse(tokenizer.backend, tokenizer.backend.encode(reply).ids, prompt=prompt, chat=chat)
        assert calls_of(parsed) == [("tide", {"days": 2})]
        for right, wrong in ("2", "7"), ("days", "dais"), ("tide", "ride"):
            assert not accepts(reply.replace(right, wrong))
    header = "<|channel|>final<|message|>" if family == "harmony" else ""
    for answer in 'It is <b>high</b>: {"tide": 7}\n', "[1] says so, é.":
        assert accepts(lead + header + answer)
        assert accepts(header + answer)


def test_it_constrains_nothing_where_no_call_is_read():
    tokenizer = tokenizer_of("qwen_json")
    chat = chat_of(tokenizer, tools=[TIDE], tool_choice="none")
    assert Grammars(tokenizer, 400).matcher([1], Sampling(), chat) is None


def test_strict_is_true_or_false():
    with pytest.raises(RequestError, match="`strict` of tool 'tide' must be True or False"):
        chat_of(tokenizer_of("qwen_json"), tools=[TIDE["function"] | {"strict": "yes"}])
