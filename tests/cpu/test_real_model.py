"""SmolLM2-135M-Instruct with the example adapters."""

import json

import pytest
from huggingface_hub import hf_hub_download
from transformers import AutoModelForCausalLM

from tests.support import ROOT, Oracle, greedy, run_python, save_adapter
from vllm_lora import LLM
from vllm_lora.lora.request import LoRARequest

pytestmark = [pytest.mark.network, pytest.mark.slow]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES = [LoRARequest(n, 1, ROOT / "examples/adapters" / n) for n in ("sql", "json", "route")]
MESSAGE = "I was charged 49 dollars twice for order 1042."


@pytest.fixture(scope="module", autouse=True)
def hub_is_reachable():
    try:
        hf_hub_download(MODEL, "model.safetensors")
    except OSError as error:
        pytest.skip(f"cannot download {MODEL}: {error}")


@pytest.fixture(scope="module")
def real_oracle():
    return Oracle(MODEL)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    root = tmp_path_factory.mktemp("real")
    random = [save_adapter(MODEL, root / str(r), r, r=r, lora_alpha=r**0.5) for r in (3, 16, 40)]
    return [None, EXAMPLES[0], *random]


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({"dtype": "float32"}, 1e-3),
        ({"dtype": "float32", "kernels": "reference"}, 1e-3),
        ({}, 0.02),
    ],
    ids=str,
)
def test_matches_peft(real_oracle, mixed, settings, tolerance):
    llm = LLM(MODEL, enable_lora=True, device="cpu", **settings)
    outputs = llm.chat([[{"role": "user", "content": MESSAGE}]] * 5, greedy(24), lora_request=mixed)
    real_oracle.check(outputs, mixed, tolerance)


def test_the_demo_runs_offline_from_the_cache():
    LLM(MODEL)
    flags = [f"--lora={adapter.name}={adapter.path}" for adapter in EXAMPLES]
    command = ["-m", "vllm_lora", "generate", MODEL, "--chat", "--prompt", MESSAGE]
    printed = run_python(*command, *flags, HF_HUB_OFFLINE="1")
    answers = dict(line[1:].split("] ", 1) for line in printed.splitlines() if line.startswith("["))
    assert answers["sql"] == "SELECT * FROM payments WHERE order_id = 1042 AND amount = 49;"
    assert json.loads(answers["json"]) == {"intent": "wrong_charge", "order": 1042, "amount": 49}
    assert answers["route"] == "team=billing priority=high"
    assert len(set(answers.values())) == 4


def test_strong_outliers_stay_within_the_tolerance(tmp_path):
    """Some inputs of each block are 1,024 times as large, and their weights as much smaller."""
    model, loud = AutoModelForCausalLM.from_pretrained(MODEL), slice(5, None, 97)
    for block in model.model.layers:
        attention, mlp = block.self_attn, block.mlp
        for source, readers in (
            (block.input_layernorm, (attention.q_proj, attention.k_proj, attention.v_proj)),
            (block.post_attention_layernorm, (mlp.gate_proj, mlp.up_proj)),
            (mlp.up_proj, (mlp.down_proj,)),
        ):
            source.weight.data[loud] *= 1024
            for reader in readers:
                reader.weight.data[:, loud] /= 1024
    model.save_pretrained(tmp_path)
    llm = LLM(str(tmp_path), tokenizer=MODEL, device="cpu")
    outputs = llm.generate([MESSAGE, "def fibonacci(n):", "1 2 3 4"], greedy(48))
    Oracle(tmp_path).check(outputs, [None] * 3, 0.02)
