"""Compare an answer with PEFT's, for each version of the adapter that may have served it."""

from types import SimpleNamespace

import torch

from tests.support import EOS
from tests.support.beams import plain_search
from tests.support.serving import Texts
from vllm_lora.sampling_params import BeamSearchParams

TOLERANCE = 1e-3
# Among a million tokens, a few have a rival within float32's rounding. Either may win.
TIE = 5e-5
_TIE_BREAKS = 20


class Judge:
    def __init__(self, model, versions):
        self._texts, self._versions = Texts(model, None), versions

    @torch.no_grad()
    def check(self, answer):
        body, choices = answer.body, answer.choices
        is_search = body.get("use_beam_search")
        prompt = self._texts.encode(body.get("prompt") or body["messages"])
        assert len(choices) == body.get("n", 1), answer
        assert answer.usage["prompt_tokens"] == len(prompt), answer
        assert answer.usage["completion_tokens"] == sum(len(c.tokens) for c in choices), answer
        for choice in choices:
            assert choice.text == self._texts.decode(choice.tokens), answer
            if choice.finish_reason == "stop":
                assert is_search or choice.tokens[-1] == EOS, answer
            else:
                assert choice.finish_reason == "length", answer
                assert len(choice.tokens) == body["max_tokens"], answer
        agrees = _beams_agree if is_search else _samples_agree
        models = map(self._versions.model, answer.versions)
        assert any(agrees(model, prompt, answer) for model in models), f"not PEFT's: {answer}"

    @torch.no_grad()
    def check_effect(self, version):
        tokens = self._texts.encode("the quick brown fox jumps over the lazy dog")
        own, base = (_logprobs(self._versions.model(one), tokens) for one in (version, None))
        assert (own - base).abs().max() > 0.2, f"{version} has no effect"


def _logprobs(model, tokens):
    return model(torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(-1)


def _samples_agree(model, prompt, answer):
    body = answer.body
    num_allowed = body.get("top_k") if body["temperature"] else 1
    for choice in answer.choices:
        rows = _logprobs(model, prompt + choice.tokens[:-1])[len(prompt) - 1 :]
        theirs = rows[range(len(rows)), choice.tokens]
        if num_allowed and (theirs < rows.topk(num_allowed).values[:, -1] - TIE).any():
            return False
        if body["logprobs"]:
            assert len(choice.logprobs) == len(choice.tokens), answer
            if not torch.allclose(torch.tensor(choice.logprobs), theirs, rtol=0, atol=TOLERANCE):
                return False
    return True


def _beams_agree(model, prompt, answer):
    params = BeamSearchParams(answer.body["n"], answer.body["max_tokens"])
    # A beam comes without its end token.
    ours = [prompt + c.tokens + [EOS] * (c.finish_reason == "stop") for c in answer.choices]

    def with_other_rounding(tokens):
        logits = model(tokens).logits
        return SimpleNamespace(logits=logits + TIE * (torch.rand_like(logits) - 0.5))

    return any(
        ours == [tokens for tokens, _, _ in plain_search(variant, prompt, params, [EOS])]
        for variant in [model, *[with_other_rounding] * _TIE_BREAKS]
    )
