"""What programs that were written for OpenAI's own service rely on."""

import openai
import pytest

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
