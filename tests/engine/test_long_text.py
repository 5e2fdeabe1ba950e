"""Long text, tokenised in windows, gives the tokens of `tokenizer.encode`, and no more work."""

import random

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, ByT5Tokenizer, PreTrainedTokenizerFast

from tests.support import CORPUS, byte_fallback_tokenizer, byte_level_tokenizer
from vllm_lora.engine.inputs import long_text
from vllm_lora.engine.inputs.prompts import PromptEncoder

RUNS = "a", "ab", "1", "123", "-", " ", "\n", "the ", "🙂", "</s>"


def in_threes():
    """Llama 3's digits, long tokens for runs, a token that swallows spaces, and an end token."""
    backend = Tokenizer(models.BPE())
    words = pre_tokenizers.Split(Regex(r" ?\p{L}+|\p{N}{1,3}|\s+(?!\S)|\s+"), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    backend.decoder = byte_level_tokenizer().backend_tokenizer.decoder
    specials = ["<s>", AddedToken("</s>", lstrip=True, rstrip=True)]
    trainer = trainers.BpeTrainer(
        special_tokens=specials, initial_alphabet=as_bytes.alphabet(), show_progress=False
    )
    backend.train_from_iterator([*CORPUS, *(run * 16 for run in RUNS[:-1])], trainer)
    ends = [("<s>", 0), ("</s>", 1)]
    backend.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=ends)
    return PreTrainedTokenizerFast(tokenizer_object=backend)


def unigram():
    pieces = ["<unk>", *"▁abthe123-", "▁the", "aaa", "aaaaa", "abab", "111", "----"]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    return PreTrainedTokenizerFast(tokenizer_object=backend)


def awkward_text(rng):
    def part():
        size = rng.choice([5, 700, 5000]) + rng.randrange(70)
        if rng.random() < 0.5:
            return (rng.choice(RUNS) * size)[:size]
        return "".join(rng.choices(rng.choice([RUNS, "0123456789", *CORPUS]), k=size))

    return "".join(part() for _ in range(5))


def check_both_ends(tokenizer, monkeypatch):
    monkeypatch.setattr(long_text, "WINDOW", 2**11)
    monkeypatch.setattr(long_text, "_WHOLE", 0)
    rng = random.Random(0)
    for _ in range(20):
        text, count, special = awkward_text(rng), rng.choice([1, 500, 10**5]), rng.random() < 0.7
        whole = tokenizer.encode(text, add_special_tokens=special, verbose=False)
        assert long_text.first_tokens(tokenizer, text, 10**6, special) == whole
        assert long_text.last_tokens(tokenizer, text, count, special)[-count:] == whole[-count:]


@pytest.mark.parametrize(
    "build", [byte_level_tokenizer, byte_fallback_tokenizer, in_threes, unigram]
)
def test_windows_give_the_whole_texts_tokens(build, monkeypatch):
    check_both_ends(build(), monkeypatch)


@pytest.mark.slow
@pytest.mark.network
def test_windows_give_a_real_tokenizers_tokens(monkeypatch):
    check_both_ends(
        AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"), monkeypatch
    )


def watched(tokenizer):
    """An encoder for a context of 20,000 tokens, and the sizes of the texts that it tokenises."""
    sizes = []

    class Watched(type(tokenizer)):
        def _encode_plus(self, text, *others, **named):
            sizes.append(len(text))
            return super()._encode_plus(text, *others, **named)

    tokenizer.__class__ = Watched
    return PromptEncoder(tokenizer, len(tokenizer), 20_000, ""), sizes


@pytest.mark.parametrize("options", [{}, {"truncate_prompt_tokens": 10**9}])
def test_text_far_past_the_context_is_refused_after_its_start(options):
    encoder, sizes = watched(byte_level_tokenizer())
    with pytest.raises(ValueError, match=r"too long \(at least \d+ tokens\)"):
        encoder.encode("1" * 8_000_000, options)
    assert 0 < sum(sizes) < 3 * long_text.WINDOW


def test_long_text_that_just_fits_is_taken():
    tokenizer = in_threes()
    text = "a" * 16 * 19_997
    encoder, expected = watched(in_threes())[0], tokenizer.encode(text)
    assert len(expected) == encoder.max_model_len - 1
    assert encoder.encode(text, {}).token_ids == expected
    with pytest.raises(ValueError, match="too long"):
        encoder.encode(text + "a", {})


@pytest.mark.parametrize("side", [None, "left", "right"])
def test_truncation_tokenises_only_the_end_that_is_kept(side):
    text = "".join(random.Random(0).choices([*CORPUS, "1234567"], k=20_000))
    whole, (encoder, sizes) = in_threes().encode(text), watched(in_threes())
    expected = {None: [0, *whole[-99:]], "left": whole[-100:], "right": whole[:100]}[side]
    options = {"truncate_prompt_tokens": 100, "truncation_side": side}
    assert encoder.encode(text, options).token_ids == expected
    assert 0 < sum(sizes) < len(text) / 4


@pytest.mark.parametrize("size", [150_000, 150_001, 150_002])
def test_the_end_of_a_run_of_digits_is_grouped_from_its_start(size):
    encoder, sizes = watched(in_threes())
    options = {"truncate_prompt_tokens": 9, "truncation_side": "left"}
    assert encoder.encode("1" * size, options).token_ids == in_threes().encode("1" * size)[-9:]
    assert max(sizes) <= long_text.WINDOW


def test_text_with_no_place_to_split_it_has_a_limit(monkeypatch):
    monkeypatch.setattr(long_text, "MAX_WINDOW", 2**17)
    encoder, sizes = watched(in_threes())
    assert encoder.encode(" " * 100_000 + "</s>", {}).token_ids == [0, 1, 1]
    with pytest.raises(ValueError, match="at most 131072 characters"):
        encoder.encode(" " * 1_000_000, {})
    assert max(sizes) == 2**17


def test_a_slow_tokenizer_takes_text_whole_up_to_a_limit():
    tokenizer, text = ByT5Tokenizer(), "the 1 " * 12_000
    assert long_text.last_tokens(tokenizer, text, 9, True) == tokenizer.encode(text)
    with pytest.raises(ValueError, match=r"slow tokenizer.* at most 1048576 characters"):
        long_text.first_tokens(tokenizer, text * 20, 9, True)
