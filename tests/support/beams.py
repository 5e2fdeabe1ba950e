"""A plain beam search over PEFT's logits: no cache, no shortcut, every step to the end."""

import shutil

import pytest
import torch

from tests.support import EOS, edit_json

# So many that a random model's beams often end.
END_TOKENS = [EOS, *range(10, 333, 16)]


def copy_with_end_tokens(model, folder):
    shutil.copytree(model, folder, dirs_exist_ok=True)
    edit_json(folder / "generation_config.json", eos_token_id=END_TOKENS)
    return str(folder)


@torch.no_grad()
def plain_search(peft_model, prompt, params, end_tokens):
    """The best (tokens, log-probability, the candidates for each new token), best first."""
    width, live, ended = params.beam_width, [(list(prompt), 0.0, [])], []
    for _ in range(params.max_tokens):
        if not live:
            break
        logits = peft_model(torch.tensor([tokens for tokens, _, _ in live])).logits[:, -1]
        going_on = []
        for (tokens, total, history), row in zip(live, logits.log_softmax(-1), strict=True):
            listed = params.allowed_token_ids or row.argsort(descending=True)[: 2 * width].tolist()
            candidates = {token: row[token].item() for token in listed}
            for token, logprob in candidates.items():
                ends = token in end_tokens and not params.ignore_eos
                beam = [*tokens, token], total + logprob, [*history, candidates]
                (ended if ends else going_on).append(beam)
        live = sorted(going_on, key=lambda beam: -beam[1])[:width]
    return sorted(ended + live, key=lambda b: -b[1] / len(b[2]) ** params.length_penalty)[:width]


def check_beams(oracle, outputs, prompts, adapters, params, end_tokens=(EOS,)):
    for output, prompt, adapter in zip(outputs, prompts, adapters, strict=True):
        expected = plain_search(oracle.model(adapter), prompt, params, end_tokens)
        assert [beam.tokens for beam in output.sequences] == [tokens for tokens, _, _ in expected]
        for beam, (_, total, history) in zip(output.sequences, expected, strict=True):
            assert beam.cum_logprob == pytest.approx(total, abs=1e-3)
            found = [{token: entry.logprob for token, entry in at.items()} for at in beam.logprobs]
            assert found == [pytest.approx(candidates, abs=1e-3) for candidates in history]
        if adapter:
            base = plain_search(oracle.model(), prompt, params, end_tokens)
            assert abs(base[0][1] - expected[0][1]) > 0.01, "the adapter has no effect"
