"""Time generation with n-gram speculation and without it."""

import argparse
import random
import statistics
import sys
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from benchmarks.report import print_table
from benchmarks.workloads import MODEL, fresh_job

NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}

_PASSAGE = (
    "The night ferry leaves the harbour at a quarter past ten and reaches the island shortly "
    "before dawn. Passengers with cars must check in an hour earlier, at the gate behind the old "
    "customs house. Dogs travel free but have to stay on the lower deck, where water and blankets "
    "are provided. The restaurant closes at midnight, although coffee can be bought from a machine "
    "near the stairs. In winter, strong winds sometimes delay the crossing, so please look at the "
    "notice board before you set out. Tickets can be changed without charge until noon on the day "
    "of travel."
)
_QUESTIONS = {
    "copy": f"Repeat this text word for word:\n\n{_PASSAGE}",
    "no repeats": "Write a short story about a lighthouse keeper who finds a message in a bottle.",
}
_OUTPUT_TOKENS, _BATCH = 100, 32


class Case(NamedTuple):
    prompts: list[list[int]]
    sampling: dict[str, Any]


def text_cases(tokenizer: Any) -> dict[str, Case]:
    cases, sampling = {}, {"temperature": 0, "max_tokens": _OUTPUT_TOKENS}
    for name, question in _QUESTIONS.items():
        messages = [{"role": "user", "content": question}]
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        prompt = tokenizer.encode(text, add_special_tokens=False)
        cases[name] = Case([prompt], sampling)
        cases[f"{name}, {_BATCH} at once"] = Case([prompt] * _BATCH, sampling)
    return cases


def random_cases(config: Any) -> dict[str, Case]:
    """The best case and the one with no drafts, both forced: random weights copy nothing."""
    cases = {}
    for workload, suffix in ("single", ""), ("base", ", many at once"):
        job = fresh_job(workload, config.vocab_size, random.Random(0))
        length = {"max_tokens": job.output_tokens}
        one_token = {"temperature": 0, "allowed_token_ids": [0]}
        cases[f"every draft right{suffix}"] = Case(job.prompts, length | one_token)
        cases[f"no repeats{suffix}"] = Case(job.prompts, length | {"temperature": 2, "seed": 0})
    return cases


def compare_speculation(settings: dict[str, Any], cases: dict[str, Case], rounds: int) -> bool:
    """Print speeds with and without speculation. Returns whether the outputs were equal."""
    from vllm_lora import LLM

    # With no prefix cache, every round computes its prompts.
    engines = [
        LLM(**settings, enable_prefix_caching=False, speculative_config=config).llm_engine
        for config in (None, NGRAM)
    ]
    are_same = []

    def rows() -> Iterator[list[str]]:
        for name, case in cases.items():
            pairs = [[_run(engine, case) for engine in engines] for _ in range(rounds + 1)][1:]
            speeds = [statistics.median(r.speed for r in runs) for runs in zip(*pairs, strict=True)]
            ratio = statistics.median(drafted.speed / plain.speed for plain, drafted in pairs)
            are_same.append(all(plain.tokens == drafted.tokens for plain, drafted in pairs))
            steps = " to ".join(str(run.num_steps) for run in pairs[0])
            same = "yes" if are_same[-1] else "NO"
            yield [name, *(f"{speed:.0f}" for speed in speeds), f"{ratio:.2f}x", steps, same]

    print_table(["Output tokens/s", "Plain", "N-gram", "Ratio", "Steps", "Same tokens"], rows())
    return all(are_same)


class _Run(NamedTuple):
    speed: float
    num_steps: int
    tokens: dict[str, list[int]]


def _run(engine: Any, case: Case) -> _Run:
    from vllm_lora.sampling_params import RequestOutputKind, SamplingParams

    kind = RequestOutputKind.FINAL_ONLY
    params = SamplingParams(**case.sampling, ignore_eos=True, output_kind=kind)
    start, num_steps, tokens = time.perf_counter(), 0, {}
    for index, prompt in enumerate(case.prompts):
        engine.add_request(str(index), prompt, params)
    while engine.has_unfinished_requests():
        tokens |= {output.request_id: output.outputs[0].token_ids for output in engine.step()}
        num_steps += 1
    return _Run(sum(map(len, tokens.values())) / (time.perf_counter() - start), num_steps, tokens)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speculation", description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    from transformers import AutoTokenizer

    cases = text_cases(AutoTokenizer.from_pretrained(MODEL))
    return int(not compare_speculation({"model": MODEL, "device": args.device}, cases, args.rounds))


if __name__ == "__main__":
    sys.exit(main())
