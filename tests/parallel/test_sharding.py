"""A model sharded over ranks gives PEFT's results, with every family and adapter feature."""

import math
import re
import shutil
from collections import Counter

import pytest

from tests.support import ROOT, Oracle, greedy, random_prompts, tokens_of
from tests.support.families import FAMILIES, save_case
from tests.support.features import GROUPS, save_group, whole_batch
from vllm_lora import LLM, register_model
from vllm_lora.exceptions import VLLMValidationError
from vllm_lora.model_loader.weights import StoredWeights
from vllm_lora.models import Linear, registry
from vllm_lora.models.llama import LlamaAttention, LlamaForCausalLM, LlamaMLP
from vllm_lora.parallel import processes

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

EVEN_HEADS = {"gpt2": {"n_head": 6}}


def serve(model, num_ranks=2, **settings):
    return LLM(model, enable_lora=True, device="cpu", tensor_parallel_size=num_ranks, **settings)


def check_case(case, llm):
    prompts = random_prompts([30, 4, 17])
    case.oracle.check(llm.generate(prompts, greedy(5), lora_request=case.mixed), case.mixed)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(threads, family, tmp_path):
    case = save_case(family, tmp_path, **EVEN_HEADS.get(family, {}))
    check_case(case, serve(case.model))
    assert threads.sums["all"] == (1 + 2 * 2) * threads.sums["first"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("group", GROUPS)
def test_every_feature_in_one_batch_takes_the_sums_of_the_base_model(threads, group, tmp_path):
    model, plain, features = save_group(group, tmp_path, **EVEN_HEADS.get(group, {}))
    prompts, chosen = whole_batch(group, plain, features, 4)
    llm, oracle = serve(model), Oracle(model)
    oracle.check(llm.generate(prompts, greedy(3), lora_request=chosen), chosen)
    sums = []
    for adapters in chosen, None:
        threads.sums.clear()
        llm.generate([[5, 6]] * len(chosen), greedy(1), lora_request=adapters)
        sums.append(dict(threads.sums))
    assert sums == [{"all": 1 + 2 * 2, "first": 1}] * 2  # The embedding, two layers and the head.


@pytest.mark.parametrize(
    ("family", "num_ranks", "sizes"),
    [
        ("llama", 6, {"intermediate_size": 96}),  # Each KV head is on three ranks.
        ("llama", 2, {"num_key_value_heads": 3}),  # A rank has one KV head twice.
        ("phi3", 3, {}),  # The same inside a fused module, and an MLP that stays whole.
        ("qwen3", 2, {"hidden_size": 73, "num_key_value_heads": 1}),  # So does the head.
    ],
)
def test_sizes_that_the_ranks_do_not_divide(threads, family, num_ranks, sizes, tmp_path):
    case = save_case(family, tmp_path, **sizes)
    check_case(case, serve(case.model, num_ranks))


def test_features_where_a_rank_repeats_a_kv_head(threads, tmp_path):
    model, plain, features = save_group("untied", tmp_path, num_key_value_heads=3)
    names = "dora", "saved linears", "pissa", "tokens by module"
    prompts, chosen = whole_batch("untied", plain, {name: features[name] for name in names}, 4)
    outputs = serve(model, kernels="reference").generate(prompts, greedy(3), lora_request=chosen)
    Oracle(model).check(outputs, chosen)


def test_a_rank_loads_only_its_shard(threads, model, monkeypatch):
    sizes, matrix = Counter(), StoredWeights.matrix

    def counted(source, name, *arguments):
        loaded = matrix(source, name, *arguments)
        sizes[source] += loaded.numel()
        return loaded

    monkeypatch.setattr(StoredWeights, "matrix", counted)
    serve(model)
    whole = Oracle(model).model().parameters()
    assert list(sizes.values()) == [sum(p.numel() for p in whole if p.ndim == 2) // 2] * 2


def test_half_precision_and_random_weights_match_one_rank(threads, model, adapters):
    prompts, chosen = random_prompts([9, 12]), [adapters[1], None]
    for settings in {"load_format": "dummy"}, {"dtype": "bfloat16", "kv_cache_dtype": "float32"}:
        one, two = (
            serve(model, count, **settings).generate(prompts, greedy(4), lora_request=chosen)
            for count in (1, 2)
        )
        assert tokens_of(one) == tokens_of(two)
        for a, b in zip(one, two, strict=True):
            totals = (output.outputs[0].cumulative_logprob for output in (a, b))
            assert math.isclose(*totals, abs_tol=1e-3)


def test_heads_that_cannot_be_sharded_are_refused_before_weights_or_processes(
    model, tmp_path, monkeypatch
):
    monkeypatch.setattr(processes, "launch", None)
    shutil.copy(f"{model}/config.json", tmp_path)
    with pytest.raises(VLLMValidationError, match=r"6 attention heads \(1, 2, 3, 6\), got 4"):
        serve(tmp_path, 4, skip_tokenizer_init=True)


def test_the_example_of_adding_a_model(threads, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    page, names = (ROOT / "docs/adding-a-model.md").read_text(), {"__name__": "__main__"}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    register_model("Starcoder2ForCausalLM", names["Starcoder2ForCausalLM"])
    case = save_case("starcoder2", tmp_path)
    check_case(case, serve(case.model))
    assert threads.sums["all"] == (1 + 2 * 2) * threads.sums["first"] > 0


class Centred(LlamaMLP):
    """Its own `forward` mixes what ranks would hold apart."""

    def forward(self, x, batch):
        inner = self.activation(self.gate_up_proj(x, batch), batch)
        return self.down_proj(inner - inner.mean(-1, keepdim=True), batch)


class Undeclared(LlamaAttention):
    tensor_parallel = ()


class Misdeclared(LlamaMLP):
    def __init__(self, config):
        super().__init__(config)
        self.down_proj = Linear(config.intermediate_size + 2, config.hidden_size, False)


@pytest.fixture
def use_modules(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})

    def use(attention, mlp):
        class Custom(LlamaForCausalLM):
            def block(self, config, layer):
                block = super().block(config, layer)
                block.self_attn = attention(config, block.self_attn.attention)
                block.mlp = mlp(config)
                return block

        register_model("LlamaForCausalLM", Custom)

    return use


def test_a_subclass_with_its_own_forward_stays_whole(threads, model, adapters, use_modules):
    use_modules(LlamaAttention, Centred)
    params = greedy(3)
    one, two = (serve(model, n).generate("a b", params, lora_request=adapters[0]) for n in (1, 2))
    assert tokens_of(one) == tokens_of(two)
    totals = (outputs[0].outputs[0].cumulative_logprob for outputs in (one, two))
    assert math.isclose(*totals, abs_tol=1e-3)
    assert threads.sums["all"] == 3 * (1 + 2)


def test_a_model_that_declares_nothing_runs_on_one_rank(model, use_modules, caplog, monkeypatch):
    monkeypatch.setattr(processes, "launch", None)
    use_modules(Undeclared, Centred)
    assert serve(model).generate("a", greedy(2))[0].finished
    assert "no tensor_parallel layers" in caplog.text


def test_a_declaration_whose_widths_do_not_fit_is_refused(model, use_modules):
    use_modules(LlamaAttention, Misdeclared)
    with pytest.raises(VLLMValidationError, match=r"Misdeclared\.tensor_parallel must be"):
        serve(model)
