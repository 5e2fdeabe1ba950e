"""What the CUDA platform says when it cannot run, and when it stands aside."""

import pytest
import torch

from tests.cuda.interpreter import CUDA, needs_interpreter
from tests.cuda.large_model import large_llm
from tests.cuda.simulator import SimulatedCuda
from tests.support import greedy, run_python
from tests.support.internals import worker_of
from vllm_lora import LLM
from vllm_lora.lora.request import LoRARequest
from vllm_lora.platforms.registry import survey
from vllm_lora_cuda import platform

pytestmark = CUDA


@pytest.fixture
def machine(monkeypatch):
    def pretend(cuda_build=True, triton=True, gpu=True, compiler=True):
        def start_driver():
            if not compiler:
                raise RuntimeError("Failed to find C compiler")

        from triton.runtime import driver

        monkeypatch.setattr(platform, "_is_interpreted", lambda: False)
        monkeypatch.setattr(torch.version, "cuda", "13.0" if cuda_build else None)
        monkeypatch.setattr(platform, "find_spec", lambda _: triton or None)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu)
        stand_in = type("Driver", (), {"get_current_target": start_driver})
        monkeypatch.setattr(type(driver), "active", stand_in)

    return pretend


@pytest.mark.parametrize(
    ("missing", "message"),
    [
        ("cuda_build", r"built without CUDA.*vllm-lora\[cuda\]"),
        ("triton", r"Triton is missing.*vllm-lora\[cuda\]"),
        ("gpu", r"no NVIDIA GPU is visible.*nvidia-smi.*vllm-lora\[cuda\]"),
        ("compiler", r"Failed to find C compiler.*gcc"),
    ],
)
def test_what_is_missing_is_named_before_any_download(machine, make_llm, missing, message):
    machine(**{missing: False})
    with pytest.raises(ValueError, match=f"'cuda' is not available: .*{message}.* here: cpu"):
        LLM("/no/such/model", device="cuda")
    assert type(worker_of(make_llm(device="auto"))).__name__ == "CpuWorker"


def test_a_complete_machine_prefers_its_gpu(machine):
    machine()
    assert next(survey()) == ("cuda", None)


@pytest.mark.parametrize("value", [0, -0.5, 1.1, 90, "0.9", float("nan")])
def test_a_bad_memory_utilization_is_refused_first(value):
    with pytest.raises(ValueError, match="gpu_memory_utilization must be"):
        LLM("/no/such/model", device="cuda", gpu_memory_utilization=value)


@needs_interpreter
def test_the_interpreter_serves_only_when_named_and_not_in_bfloat16(make_llm):
    assert type(worker_of(make_llm(device="auto"))).__name__ == "CpuWorker"
    with pytest.raises(ValueError, match="bfloat16 under TRITON_INTERPRET"):
        make_llm(device="cuda", dtype="bfloat16")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lora_dtype", "kv_cache_dtype"])
def test_a_type_that_loses_the_tensor_cores_is_pointed_out(h100, tmp_path, caplog, name):
    large_llm(tmp_path, max_num_seqs=1, **{name: "bfloat16"})
    assert "tensor cores" not in caplog.text
    large_llm(tmp_path, max_num_seqs=1, **{name: "float32"})
    assert f"{name} differs from dtype" in caplog.text


def test_an_old_gpu_gets_the_reference_kernels(cuda_llm, oracle, adapters, monkeypatch, caplog):
    SimulatedCuda(monkeypatch, "cpu", capability=(7, 5))
    oracle.check(cuda_llm().generate("hello", greedy(), lora_request=adapters[0]), adapters[:1])
    assert caplog.text.count("older than compute capability 8.0") == 1


@pytest.mark.slow
def test_the_reference_kernels_need_no_triton(model, adapters):
    program = (
        "import sys; sys.modules['triton'] = None\n"
        "from vllm_lora import LLM; from vllm_lora.lora.request import LoRARequest\n"
        f"llm = LLM({model!r}, device='cuda', kernels='reference', enable_lora=True)\n"
        f"[out] = llm.generate([5], lora_request=LoRARequest('a', 1, {adapters[0].path!r}))\n"
        "print(out.outputs[0].finish_reason)"
    )
    assert run_python("-c", program).strip() == "length"


@pytest.mark.slow
def test_a_program_for_neuron_runs_on_one_gpu(
    cuda_llm, adapters, oracle, real_graphs, monkeypatch, caplog
):
    monkeypatch.setattr(platform, "count_gpus", lambda: 1)
    modules = [{"name": adapter.name, "path": adapter.path} for adapter in adapters[:2]]
    overrides = {"skip_warmup": True, "lora_modules": modules}
    llm = cuda_llm(tensor_parallel_size=2, override_neuron_config=overrides, enforce_eager=True)
    named = [LoRARequest(adapter.name, 0, " ") for adapter in adapters[:2]]
    oracle.check(llm.generate(["a", "b"], greedy(2), lora_request=named), adapters[:2])
    assert "using one rank" in caplog.text
