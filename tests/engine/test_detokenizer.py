"""Text given out token by token must add up to what the tokenizer decodes at once."""

import random

import pytest

from tests.support import BOS, byte_fallback_tokenizer, byte_level_tokenizer
from vllm_lora.engine.outputs.detokenizer import Detokenizer

PIECES = ["the", " ", "  ", " fox", "é", "日本語", "🙂", "👩‍👩‍👧", "\n", " .", "\ufffd"]


@pytest.mark.parametrize("make_tokenizer", [byte_level_tokenizer, byte_fallback_tokenizer])
@pytest.mark.parametrize("skip_special", [True, False])
def test_pieces_are_whole_characters_that_continue_the_prompt(make_tokenizer, skip_special):
    tokenizer, rng = make_tokenizer(), random.Random(0)

    def decode(token_ids):
        return tokenizer.decode(token_ids, skip_special_tokens=skip_special)

    for _ in range(300):
        text = "the" + "".join(rng.choices(PIECES, k=rng.randint(1, 12)))
        tokens = tokenizer.encode(text, add_special_tokens=False)
        boundaries = [i for i in range(1, len(tokens) + 1) if "\ufffd" not in decode(tokens[:i])]
        cut = rng.choice(boundaries)
        tokens.insert(rng.choice(boundaries), BOS)
        if "\ufffd" in decode(tokens[:cut]):
            cut += 1
        detokenizer = Detokenizer(tokenizer, tokens[:cut], skip_special, True)
        given = decode(tokens[:cut])
        for token in tokens[cut:]:
            piece, hides = detokenizer.peek(token), skip_special and token == BOS
            given += (pushed := detokenizer.push(token))
            assert piece == ("<s>" if hides else pushed)
            assert decode(tokens).startswith(given)
        assert given + detokenizer.flush() == decode(tokens)


def test_any_tokens_at_all_add_up_to_the_tokenizers_text():
    tokenizer, rng = byte_level_tokenizer(), random.Random(0)
    for _ in range(500):
        tokens = rng.choices(range(len(tokenizer) + 30), k=rng.randint(1, 30))
        detokenizer = Detokenizer(tokenizer, tokenizer.encode("the"), True, True)
        text = "".join(map(detokenizer.push, tokens)) + detokenizer.flush()
        assert text == tokenizer.decode(tokens, skip_special_tokens=True)


@pytest.mark.parametrize("make_tokenizer", [byte_level_tokenizer, byte_fallback_tokenizer])
@pytest.mark.parametrize("skip_special", [True, False])
def test_the_stream_gives_the_pieces_of_a_tokenizer_that_decodes_in_python(
    make_tokenizer, skip_special
):
    fast, own, rng, calls = make_tokenizer(), make_tokenizer(), random.Random(0), []

    class Own(type(own)):
        def decode(self, *given, **options):
            calls.append(given)
            return super().decode(*given, **options)

    own.__class__ = Own
    words = fast.encode("".join(PIECES), add_special_tokens=False)
    for _ in range(400):
        tokens = rng.choices([*range(len(fast) + 9), *words * 9], k=rng.randint(1, 30))
        prompt = rng.choices(words, k=rng.randrange(4))
        both = [Detokenizer(one, prompt, skip_special, True) for one in (fast, own)]
        calls.clear()
        for token in tokens:
            if rng.random() < 0.2:
                assert both[0].peek(words[0]) == both[1].peek(words[0])
            assert both[0].push(token) == both[1].push(token), (prompt, tokens)
        assert both[0].flush() == both[1].flush() and len(calls) >= len(tokens)
