"""Which class serves a checkpoint, and the example of docs/adding-a-model.md."""

import re
import shutil
import sys
import tomllib

import pytest

import vllm_lora
from tests.support import ROOT, edit_json, greedy, random_prompts
from tests.support.families import FAMILIES, WINDOW, save_case
from vllm_lora import LLM, models
from vllm_lora.entrypoints.cli import main
from vllm_lora.models import registry
from vllm_lora.models.llama import LlamaForCausalLM

PAGE = (ROOT / "docs/adding-a-model.md").read_text()
EXAMPLE, REGISTRATION, ENTRY_POINT = re.findall(r"```\w+\n(.*?)```", PAGE, re.DOTALL)
PROMPTS = random_prompts([30, 20, 5])


@pytest.fixture(autouse=True)
def example(tmp_path, monkeypatch):
    """Importable, but not registered."""
    monkeypatch.setattr(registry, "_registered", {})
    (tmp_path / "starcoder2.py").write_text(EXAMPLE)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("starcoder2", None)


@pytest.fixture(scope="module")
def starcoder(tmp_path_factory):
    scaling = {"rope_type": "linear", "factor": 2.0}
    settings = {"sliding_window": WINDOW, "rope_theta": 50.0, "rope_scaling": scaling}
    return save_case("starcoder2", tmp_path_factory.mktemp("starcoder2"), **settings)


def edited(model, folder, **changes):
    copy = shutil.copytree(model, folder / "edited")
    edit_json(copy / "config.json", **changes)
    return copy


def install(folder, group, entries):
    metadata = folder / "plugins-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: plugins\nVersion: 1.0\n")
    lines = [f"[{group}]", *(f"{name} = {target}" for name, target in entries.items())]
    (metadata / "entry_points.txt").write_text("\n".join(lines))


def check(case):
    outputs = LLM(case.model, enable_lora=True).generate(PROMPTS, greedy(), lora_request=case.mixed)
    case.oracle.check(outputs, case.mixed)


def test_the_example_is_refused_until_it_is_registered(starcoder):
    with pytest.raises(ValueError, match=r"Starcoder2.*Supported: Llama.*GPT2.*register_model"):
        LLM(starcoder.model)
    exec(REGISTRATION)
    assert "starcoder2" not in sys.modules
    check(starcoder)


def test_the_command_line_sees_an_entry_point(starcoder, tmp_path, capsys):
    [(group, entries)] = tomllib.loads(ENTRY_POINT)["project"]["entry-points"].items()
    install(tmp_path, group, entries)
    main(["generate", starcoder.model, "--prompt", "the fox", "--max-tokens", "2"])
    assert capsys.readouterr().out.startswith("[base]")


def test_a_bad_entry_point_harms_only_its_own_architecture(starcoder, model, tmp_path, caplog):
    entries = dict.fromkeys(["Starcoder2ForCausalLM", "LlamaForCausalLM"], "no_such_module:Model")
    install(tmp_path, registry.ENTRY_POINT_GROUP, entries)
    LLM(model)
    assert "the name 'LlamaForCausalLM' is taken" in caplog.text
    with pytest.raises(ValueError, match="no_such_module:Model failed to load"):
        LLM(starcoder.model)


@pytest.mark.parametrize("name", ["NovelNetwork", "novel"])
def test_a_type_that_transformers_does_not_know(starcoder, tmp_path, name):
    from starcoder2 import Starcoder2ForCausalLM

    vllm_lora.register_model(name, Starcoder2ForCausalLM)
    changes = {"model_type": "novel", "tie_word_embeddings": True}
    architectures = [name] if name == "NovelNetwork" else None
    check(
        starcoder._replace(
            model=edited(starcoder.model, tmp_path, architectures=architectures, **changes)
        )
    )


def test_a_registered_class_replaces_a_built_in_one(model):
    class Replacement(LlamaForCausalLM):
        def __init__(self, config):
            raise ValueError("the replacement")

    vllm_lora.register_model("LlamaForCausalLM", Replacement)
    with pytest.raises(ValueError, match="the replacement"):
        LLM(model)


@pytest.mark.parametrize("wrong", [dict, "starcoder2", "a:b:c", None], ids=str)
def test_only_a_model_class_can_be_registered(wrong):
    with pytest.raises(ValueError, match="a CausalLM subclass or a 'module:Class' string"):
        vllm_lora.register_model("Novel", wrong)


def test_a_string_must_lead_to_a_model_class(starcoder):
    vllm_lora.register_model("Starcoder2ForCausalLM", "starcoder2:MLP")
    with pytest.raises(ValueError, match="starcoder2:MLP must be a CausalLM subclass"):
        LLM(starcoder.model)


@pytest.mark.parametrize(
    "changes",
    [
        {"architectures": None},
        {"architectures": ["LLaMAForCausalLM"]},
        {"architectures": ["MistralForCausalLM"], "sliding_window": 2},
        {"model_type": "renamed"},
    ],
    ids=str,
)
def test_llama_under_other_names(model, oracle, tmp_path, changes):
    outputs = LLM(edited(model, tmp_path, **changes)).generate(PROMPTS, greedy())
    oracle.check(outputs, [None] * 3)


@pytest.mark.parametrize(
    "changes",
    [
        {"model_type": "granite"},
        {"model_type": "renamed", "auto_map": {"AutoModelForCausalLM": "own.LlamaForCausalLM"}},
        {"architectures": ["LlamaForSequenceClassification"]},
        {"quantization_config": {"quant_method": "gptq"}},
    ],
    ids=str,
)
def test_a_refusal_lists_what_is_supported(model, tmp_path, changes):
    vllm_lora.register_model("Novel", "no_such_module:Model")
    with pytest.raises(ValueError, match=r"not supported.*LlamaForCausalLM, Mistral.*, Novel"):
        LLM(edited(model, tmp_path, **changes))


def test_the_docs_and_the_tests_cover_every_export_and_architecture():
    assert all(re.search(rf"`{name}[`(]", PAGE) for name in models.__all__)
    table = (ROOT / "docs/models.md").read_text()
    assert all(f"| `{name}` |" in table for name in registry._BUILT_IN)
    assert set(FAMILIES) == set(registry._BUILT_IN.values())
