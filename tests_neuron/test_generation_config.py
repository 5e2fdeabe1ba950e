"""The sampling defaults in a model's generation_config.json are served, as on any platform."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.support import Oracle, edit_json, random_prompts, tokens_of
from tests.support.serving import Texts, check_error, lora_flags, on_a_thread
from tests_neuron.support import DEVICE, by_name, check_frequencies, start

SMALL = "--max-num-seqs=2", "--max-model-len=64"
PROMPT, LENGTH = "the quick brown fox jumps over the lazy dog", 24


@pytest.fixture
def with_defaults(model, tmp_path):
    def copy(**defaults):
        folder = shutil.copytree(model, tmp_path / "model")
        edit_json(Path(folder, "generation_config.json"), **defaults)
        return str(folder)

    return copy


@pytest.mark.parametrize("framework", ["nxdi", "tnx"])
def test_repetition_penalty_offline(request, with_defaults, model, oracle, adapters, framework):
    request.getfixturevalue(framework)
    folder = with_defaults(repetition_penalty=1.5, temperature=0, max_new_tokens=LENGTH)
    registered = adapters[:1] if framework == "nxdi" else []
    chosen, peft, plain = [None, *registered], Texts(folder, Oracle(folder)), Texts(model, oracle)
    outputs = start(folder, registered).generate(
        [PROMPT] * len(chosen), lora_request=by_name(chosen)
    )
    for tokens, adapter in zip(tokens_of(outputs), chosen, strict=True):
        assert (
            tokens == peft.tokens(adapter, PROMPT, LENGTH) != plain.tokens(adapter, PROMPT, LENGTH)
        )


def test_repetition_penalty_through_the_server(nxdi, with_defaults, model, oracle, adapters):
    folder = with_defaults(do_sample=True, repetition_penalty=1.5, top_p=0.8, top_k=20)
    peft, plain = Texts(folder, Oracle(folder)), Texts(model, oracle)
    with on_a_thread(folder, *lora_flags(adapters[:1]), *SMALL, device="neuron") as server:
        for name, adapter in ("base", None), (adapters[0].name, adapters[0]):
            text = server.text(name, PROMPT, LENGTH)
            assert text == peft(adapter, PROMPT, LENGTH) != plain(adapter, PROMPT, LENGTH)
        chat = {"model": "base", "messages": [{"role": "user", "content": "the fox"}]}
        assert server.call("/v1/chat/completions", chat).status == 200


@pytest.mark.parametrize(
    "defaults",
    [
        {"temperature": 0.7, "top_k": 8, "top_p": 0.8, "repetition_penalty": 1.05},
        {"temperature": 0.6, "top_k": 0, "top_p": 0.6},
        {"top_k": 300, "min_p": 0.5},
    ],
)
def test_draws_follow_the_defaults_as_in_transformers(nxdi, with_defaults, defaults):
    folder = with_defaults(do_sample=True, max_new_tokens=1, **defaults)
    [prompt] = random_prompts([3])
    generated = (
        Oracle(folder)
        .model()
        .generate(torch.tensor([prompt]), output_scores=True, return_dict_in_generate=True)
    )
    check_frequencies(start(folder).generate([prompt] * 600), generated.scores[0][0].softmax(-1))


def test_presence_and_frequency_penalties(nxdi, with_defaults, oracle):
    """Transformers lacks these two. Negative values invite repeats, which shows their effect."""
    folder = with_defaults(presence_penalty=-1.5, frequency_penalty=-0.5, temperature=0)
    [output] = start(folder).generate(PROMPT)
    [sample] = output.outputs
    scores = oracle.output_logprobs(output, sample, None)
    drawn = torch.nn.functional.one_hot(torch.tensor(sample.token_ids), scores.shape[1])
    counts = drawn.cumsum(0) - drawn
    penalised = scores + 1.5 * (counts > 0) + 0.5 * counts
    assert sample.token_ids == penalised.argmax(-1).tolist() != scores.argmax(-1).tolist()


@pytest.mark.parametrize("mode", ["without logits", "speculating"])
def test_a_server_that_cannot_follow_a_default_starts_and_names_its_source(
    nxdi, with_defaults, model, oracle, mode
):
    flags = {
        "without logits": ["--override-neuron-config", json.dumps(DEVICE)],
        "speculating": ["--spec-model", model, "--spec-tokens=3"],
    }[mode]
    folder = with_defaults(repetition_penalty=1.5)
    with on_a_thread(folder, *flags, *SMALL, device="neuron") as server:
        answer = server.call("/v1/completions", {"model": "base", "prompt": "a", "temperature": 0})
        check_error(answer, 400, "repetition_penalty", "generation_config.json")
        text = server.text("base", extra_body={"repetition_penalty": 1})
        assert text == Texts(model, oracle)(None)
