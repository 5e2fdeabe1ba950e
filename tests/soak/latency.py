"""The light tenant's time to its first token, on a server with default settings."""

from benchmarks import tenants
from tests.support import save_adapter
from tests.support.serving import as_a_process, lora_flags

NUM_REQUESTS = 300


def report(model, folder):
    (keys := folder / "latency.toml").write_text(tenants.KEYS)
    adapters = [save_adapter(model, folder / f"adapter{seed}", seed) for seed in range(2)]
    words = "-m", "vllm_lora", "serve", model, *lora_flags(adapters), "--api-keys-file", keys
    with as_a_process(folder / "latency.log", *words) as server:
        print("The light tenant. The aim is a p99 to the first token within 2 times that alone.\n")
        tenants.report(server.port, list(tenants.FLOODS), NUM_REQUESTS)
