from importlib.util import find_spec

import pytest

# A machine that only checks a GPU need not have these.
if not all(map(find_spec, ["fastapi", "uvicorn", "prometheus_client", "openai"])):
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(scope="session")
def peft(model, oracle):
    from tests.support.serving import Texts

    return Texts(model, oracle)


@pytest.fixture(scope="module")
def server(model, adapters):
    from tests.support.serving import lora_flags, on_a_thread

    with on_a_thread(model, *lora_flags(adapters)) as endpoint:
        yield endpoint


@pytest.fixture(autouse=True)
def no_wait_for_stillness(monkeypatch):
    """`--lora-dir` takes a folder at once, and only for a request. Some tests set their own."""
    monkeypatch.setattr("vllm_lora.entrypoints.server.served_models._SWEEP_SECONDS", 1000)
    monkeypatch.setattr("vllm_lora.entrypoints.server.names.folders.STILL_SECONDS", 0)
