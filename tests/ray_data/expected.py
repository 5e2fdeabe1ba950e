"""PEFT's answer to a row."""

import pytest

GREEDY = {"temperature": 0, "max_tokens": 6, "ignore_eos": True, "logprobs": 0}


def check_against_peft(oracle, rows, adapters):
    for row, adapter in zip(rows, adapters, strict=True):
        tokens = list(row["generated_tokens"])
        assert len(tokens) == GREEDY["max_tokens"]
        whole = [*row["prompt_token_ids"], *tokens[:-1]]
        expected = oracle.logits(whole, adapter)[-len(tokens) :].log_softmax(-1)
        assert tokens == expected.argmax(-1).tolist()
        ours = [at[token]["logprob"] for token, at in zip(tokens, row["logprobs"], strict=True)]
        assert ours == pytest.approx(expected.amax(-1).tolist(), abs=1e-3)
        if adapter is not None:
            base = oracle.logits(whole)[-len(tokens) :].log_softmax(-1)
            assert (expected - base).abs().max() > 0.2, "the adapter has no effect"
