"""What a request costs the step thread: its samples, their logprobs and their stop strings."""

import random
import weakref

from tests.support import greedy, random_prompts
from vllm_lora import SamplingParams
from vllm_lora.engine.outputs.detokenizer import Detokenizer
from vllm_lora.engine.outputs.stop_strings import StopStrings
from vllm_lora.sampling_params import BeamSearchParams, RequestOutputKind

[PROMPT] = random_prompts([12])


def test_samples_that_never_run_get_no_detokenizer(llm, monkeypatch):
    monkeypatch.setattr(Detokenizer, "of_output", None)
    llm.llm_engine.add_request("many", PROMPT, SamplingParams(n=2048))
    [output] = llm.llm_engine.cut_short(["many"])
    assert [(s.token_ids, s.finish_reason) for s in output.outputs] == [([], "abort")] * 2048


def test_logprobs_that_were_sent_as_a_delta_are_not_kept(llm):
    engine, params = llm.llm_engine, greedy(4, logprobs=2, output_kind=RequestOutputKind.DELTA)
    engine.add_request("delta", PROMPT, params)
    sent = [weakref.ref(one) for one in engine.step()[0].outputs[0].logprobs[0].values()]
    kept = [one() for one in sent]
    engine.abort_request("delta")
    assert sent and not any(kept)


def test_a_beams_unfinished_character_is_in_no_other_beams_candidates(llm):
    tokens = llm.get_tokenizer().convert_tokens_to_ids(["æ", "ç"])  # Each begins a character.
    [output] = llm.beam_search([PROMPT], BeamSearchParams(2, 1, allowed_token_ids=tokens))
    assert len(output.sequences) == 2
    for beam in output.sequences:
        texts = {token: one.decoded_token for token, one in beam.logprobs[0].items()}
        assert texts == dict.fromkeys(tokens, "") | {beam.tokens[-1]: "\ufffd"}


def test_the_stop_string_that_ends_first_in_the_new_text_is_found():
    rng = random.Random(0)
    for _ in range(2000):
        strings = ["".join(rng.choices("abc", k=rng.randint(1, 4))) for _ in range(4)]
        text, num_searched = "".join(rng.choices("abc", k=8)), rng.randint(0, 8)
        matches = (
            (end, string)
            for end in range(num_searched + 1, 9)
            for string in strings
            if text[:end].endswith(string)
        )
        assert StopStrings(strings).find(text, num_searched) == next(matches, None)
