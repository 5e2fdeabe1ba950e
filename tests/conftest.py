import signal
import sys
import time
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import constants, file_download, hf_api
from huggingface_hub.utils import _http

from tests.cuda import interpreter  # noqa: F401 (before anything can import Triton)
from tests.lora.hub_server import Hub
from tests.support import Oracle, save_adapter, save_model
from vllm_lora import LLM
from vllm_lora_cuda.platform import CudaPlatform

# A shell's background job starts with SIGINT ignored, and the Ctrl-C tests need it.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def state_home(tmp_path_factory):
    """No server that a test starts keeps its state in the real home."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state-home")))
        yield


@pytest.fixture(autouse=True)
def hide_the_accelerators(request, monkeypatch):
    """Outside the CUDA suite, device="auto" means the same on every machine."""
    for package in "neuronx_distributed_inference", "transformers_neuronx":
        monkeypatch.setitem(sys.modules, package, None)
    if not request.node.get_closest_marker("cuda"):
        monkeypatch.setattr(CudaPlatform, "why_unavailable", lambda _: "hidden by the tests")


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def adapters(model, tmp_path_factory):
    """Ranks 3, 16 and 40, with different targets and file types."""
    root = tmp_path_factory.mktemp("adapters")
    return [
        save_adapter(model, root / "rank3", 0, r=3),
        save_adapter(
            model,
            root / "rank16",
            1,
            torch.bfloat16,
            r=16,
            lora_alpha=32,
            target_modules=["q_proj", "v_proj"],
        ),
        save_adapter(
            model,
            root / "rank40",
            2,
            torch.float16,
            r=40,
            lora_alpha=40,
            target_modules=["k_proj", "up_proj", "down_proj"],
        ),
    ]


@pytest.fixture(scope="session")
def oracle(model):
    return Oracle(model)


@pytest.fixture(scope="session")
def make_llm(model):
    return lambda **settings: LLM(model, **{"enable_lora": True, "device": "cpu"} | settings)


@pytest.fixture
def llm(make_llm):
    return make_llm()


@pytest.fixture
def steps(monkeypatch):
    """For each step that a worker runs, the (adapter, number of tokens) of its sequences."""
    from vllm_lora.runtime.worker import TorchWorker

    seen, execute = [], TorchWorker.execute

    def record(worker, step):
        if step.sequences:
            seen.append([(s.adapter, s.stop - s.start) for s in step.sequences])
        return execute(worker, step)

    monkeypatch.setattr(TorchWorker, "execute", record)
    return seen


@pytest.fixture
def hub(monkeypatch):
    with Hub() as server:
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        for module in constants, file_download:  # Older releases keep a copy.
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(hf_api.api, "endpoint", server.url)
        # The client waits for up to half a minute between its retries.
        monkeypatch.setattr(
            _http, "time", SimpleNamespace(**vars(time) | {"sleep": lambda _: None})
        )
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        assert file_download.hf_hub_url("a/b", "c").startswith(server.url), "not on loopback"
        yield server
        server.shutdown()
