"""Text given out token by token must add up to what the tokenizer decodes at once."""

import random

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

from tests.support import BOS, byte_level_tokenizer
from vllm_lora.engine.detokenizer import Detokenizer

PIECES = ["the", " ", "  ", " fox", "é", "日本語", "🙂", "👩‍👩‍👧", "\n", " .", "\ufffd"]


def byte_fallback_tokenizer():
    """Llama 2's kind: spaces are ▁, the first is dropped, and rare characters become bytes."""
    names = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁thefox.", "▁f"]
    vocabulary = {name: index for index, name in enumerate(names)}
    backend = Tokenizer(models.BPE(vocabulary, [("▁", "f")], byte_fallback=True))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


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
            given += detokenizer.push(token)
            assert decode(tokens).startswith(given)
        assert given + detokenizer.flush() == decode(tokens)


def test_any_tokens_at_all_add_up_to_the_tokenizers_text():
    tokenizer, rng = byte_level_tokenizer(), random.Random(0)
    for _ in range(500):
        tokens = rng.choices(range(len(tokenizer) + 30), k=rng.randint(1, 30))
        detokenizer = Detokenizer(tokenizer, tokenizer.encode("the"), True, True)
        text = "".join(map(detokenizer.push, tokens)) + detokenizer.flush()
        assert text == tokenizer.decode(tokens, skip_special_tokens=True)
