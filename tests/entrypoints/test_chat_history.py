"""A history as OpenAI's clients send it gives the prompt that transformers renders for it."""

import copy
import json

import pytest

from tests.support import byte_level_tokenizer, greedy

ARGUMENTS = {"city": "Zürich", "days": [1, 2]}
USER = {"role": "user", "content": "fox?"}
RESULT = {"role": "tool", "tool_call_id": "1", "content": "dog"}
# As Llama 3.1's, which tests for the key, and as DeepSeek's, which wants null and a text.
BY_KEY = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% if 'tool_calls' in m %}<calls>"
    "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}"
    "{% endfor %}{% endif %}{% if m.function_call is defined %}!{% endif %}{% endfor %}"
)
BY_NULL = (
    "{% for m in messages %}{% if m['content'] is none %}{% for c in m['tool_calls'] %}"
    "{{ '<call>' + c['function']['arguments'] }}{% endfor %}{% else %}{{ m['content'] }}"
    "{% endif %}{% endfor %}"
)
PRINTS = "{{ messages[1].tool_calls[0].function.arguments }}"
BY_TYPE = "{% for m in messages %}{{ m.content if m.content is string else '<call>' }}{% endfor %}"
SEARCHES = "{% for m in messages %}{{ 'x' in m.content }}{{ m.tool_calls | length }}{% endfor %}"


def calling(arguments, **fields):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call], **fields}


def saying(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def as_the_client_returns(message):
    absent = "content", "refusal", "annotations", "audio", "function_call", "tool_calls"
    return dict.fromkeys(absent) | message


@pytest.mark.parametrize(
    ("template", "sent", "meant"),
    [
        (BY_KEY, as_the_client_returns(calling(json.dumps(ARGUMENTS))), calling(ARGUMENTS)),
        (BY_KEY, calling(ARGUMENTS, content="the"), calling(ARGUMENTS, content="the")),
        *((BY_KEY, calling(nothing), calling({})) for nothing in ("", " ", "{}", "null", None)),
        (BY_KEY, saying("the", tool_calls=[]), saying("the")),
        (BY_KEY, as_the_client_returns(saying("the")), saying("the")),
        (BY_KEY, saying([{"type": "refusal", "refusal": "No."}]), saying("No.")),
        (BY_KEY, saying(None, refusal="No."), saying("No.")),
        (PRINTS, calling('{"a":true}'), calling('{"a":true}')),
        (BY_TYPE, calling("{}", content=None), calling({}, content=None)),
        (SEARCHES, calling("{}", content=None), calling({}, content="")),
        (BY_NULL, calling('{"a": 1}', content=None), calling('{"a": 1}', content=None)),
    ],
)
def test_the_prompt_is_transformers(llm, template, sent, meant):
    history = [USER, sent, RESULT, USER]
    untouched = copy.deepcopy(history)
    [output] = llm.chat(history, greedy(1), chat_template=template)
    assert output.prompt == byte_level_tokenizer().apply_chat_template(
        [USER, meant, RESULT, USER], chat_template=template, tokenize=False
    )
    assert history == untouched


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        (calling('{"city": '), "JSON as arguments"),
        (saying("a", tool_calls="f"), "tool_calls must be a list"),
        (saying("a", tool_calls=["f"]), "tool_calls must be a list of dicts"),
    ],
)
def test_a_malformed_call_is_named(llm, sent, cause):
    with pytest.raises(ValueError, match=cause):
        llm.chat([USER, sent], chat_template=BY_KEY)
