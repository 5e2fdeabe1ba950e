"""Requests that deserve an answer, and their replies in one form."""

from dataclasses import dataclass, field

from tests.support.serving import events

COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
# Prompts share these, so that a prefix cached under one adapter is there to be misused by another.
OPENINGS = ["the fox", "the quick brown fox jumps over the lazy dog " * 3, "naïve café"]
WORDS = ["the", "lazy", "dog", "日本語", "🙂", "and", "more", "7"]
MAX_CHOICES = 3


@dataclass
class Choice:
    text: str = ""
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    finish_reason: str | None = None


@dataclass
class Answer:
    body: dict
    versions: list  # Those that may have served it.
    choices: list
    usage: dict


def draw(rng, name):
    """Returns the kind of request, its route and its body."""
    prompt = " ".join([rng.choice(OPENINGS), *rng.choices(WORDS, k=rng.randrange(4))])
    body = {"model": name, "max_tokens": rng.randint(1, 32), "return_token_ids": True}
    kind = rng.choice(["greedy", "greedy", "sampled", "sampled", "beam"])
    if kind == "greedy":
        body |= {"temperature": 0}
    elif kind == "sampled":
        body |= {"temperature": rng.uniform(0.5, 1.5), "n": rng.randint(1, MAX_CHOICES)}
        body |= rng.choice([{"top_k": 5}, {"top_k": 40, "top_p": 0.9}, {"min_p": 0.05}, {}])
        body |= rng.choice([{"seed": rng.getrandbits(31)}, {}])
    else:
        body |= {"use_beam_search": True, "n": rng.randint(2, MAX_CHOICES)}
        body |= {"max_tokens": rng.randint(2, 6)}
    if rng.random() < 0.5:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    # Only its logprobs tell which adapter made a draw.
    has_logprobs = kind == "sampled" or (kind == "greedy" and rng.random() < 0.5)
    if rng.random() < 0.5:
        return kind, COMPLETE, body | {"prompt": prompt, "logprobs": 1 if has_logprobs else None}
    messages = [{"role": "user", "content": prompt}]
    return kind, CHAT, body | {"messages": messages, "logprobs": has_logprobs}


def chunks_of(reply):
    """An error, wherever it came, is the last."""
    return [reply.json] if reply.json else events(reply.text)


def join(chunks):
    """The choices, in order."""
    choices = {}
    for part in (part for chunk in chunks for part in chunk["choices"]):
        choice = choices.setdefault(part["index"], Choice())
        assert choice.finish_reason is None, f"a choice went on after its end: {chunks}"
        message, logprobs = part.get("message") or part.get("delta"), part["logprobs"] or {}
        choice.text += message["content"] if message else part["text"]
        choice.tokens += part.get("token_ids", [])
        choice.logprobs += logprobs.get("token_logprobs", [])
        choice.logprobs += [entry["logprob"] for entry in logprobs.get("content", [])]
        choice.finish_reason = part["finish_reason"]
    return [choices[index] for index in range(len(choices))]
