"""Requests that the server must refuse, each at a different depth."""

from tests.soak.questions import CHAT, COMPLETE
from tests.support.serving import JSON, check_error, events

MAX_BODY_BYTES = 20_000
LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
_BAD_FIELDS = [  # With a word that the error must have.
    ({"temperature": -1}, "temperature"),
    ({"top_p": "high"}, "top_p"),
    ({"n": 3000}, "n"),
    ({"max_tokens": 257}, "max_tokens"),
    ({"logit_bias": {"333": 1}}, "logit_bias"),
    ({"stop": ["a"] * 257}, "stop"),
    ({"prompt_logprobs": 1, "stream": True}, "prompt_logprobs"),
    ({"tools": [{"type": "function"}]}, "tools"),
    ({"use_beam_search": True, "n": 2, "stop": "a"}, "stop"),
    ({"prompt": "x" * 300, "messages": [{"role": "user", "content": "x" * 300}]}, "too long"),
    ({"prompt": [[5], [333]], "messages": []}, ""),
    ({"prompt": "", "messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, ""),
]


def make_one(server, rng, adapter_name, empty_folder):
    """`adapter_name` is one that stays loaded. Returns whether the request reached a step."""
    route, new = rng.choice([COMPLETE, CHAT]), f"unknown-{rng.getrandbits(64)}"
    good = {"model": adapter_name, "prompt": "a", "messages": [{"role": "user", "content": "a"}]}
    good |= {"max_tokens": 2}
    overflowing = good | {"lora_scale": 1e38}  # It is accepted, and fails in a step.
    cases = [(400, word, route, good | fields) for fields, word in _BAD_FIELDS] + [
        (400, "JSON", route, b'{"prompt": "a'),
        (400, "JSON", route, b'{"prompt": "\xff"}'),
        (400, "Content-Type", route, good, {"Content-Type": "text/plain"}),
        (400, "finite", route, overflowing),
        (200, "finite", route, overflowing | {"stream": True}),
        (400, "out of range", "/detokenize", {"tokens": [2**70]}),
        (400, "already", LOAD, {"lora_name": adapter_name, "lora_path": str(empty_folder)}),
        (401, "key", route, good, JSON | {"Authorization": f"Bearer {new}"}),
        (404, new, route, good | {"model": new}),
        (404, new, f"/v1/{new}", good),
        (404, new, LOAD, {"lora_name": new, "lora_path": str(empty_folder / new)}),
        (404, new, UNLOAD, {"lora_name": new}),
        (405, "", route, None),
        (413, "bytes", route, b" " * (MAX_BODY_BYTES + 1)),
    ]
    status, word, *request = rng.choice(cases)
    reply = server.call(*request)
    if status == 200:
        assert reply.status == 200 and word in events(reply.text)[-1]["error"]["message"]
    else:
        check_error(reply, status, word)
    return word == "finite"
