"""A folder means the same adapter on a disk, on the Hub and in a remote store."""

import json
import random
from collections import Counter

from vllm_lora.engine.arg_utils import EngineArgs
from vllm_lora.lora import sources
from vllm_lora.lora.peft_format.files import SizeLimit
from vllm_lora.lora.sources.local import locate

CONFIG = "adapter_config.json"
FOLDERS = ["sql", "a[1]", "checkpoint-5", "checkpoint-5/sql", "checkpoint-10/b", "runs/deep"]
CHANCES = {
    CONFIG: 0.75,
    "adapter_model.safetensors": 0.6,
    "adapter_model.bin": 0.4,
    "new_embeddings.safetensors": 0.2,
    "new_embeddings.bin": 0.2,
    "config.json": 0.2,
    "model.safetensors": 0.2,
    "tokenizer.json": 0.2,
    "chat_template.jinja": 0.2,
    "additional_chat_templates/tool_use.jinja": 0.15,
    "additional_chat_templates/notes.txt": 0.1,
    "optimizer.pt": 0.3,
}


def write_tree(root, rng):
    """Each file holds its own path, so a copy tells where it came from."""
    names = ["README.md"]
    for folder in "", *rng.sample(FOLDERS, rng.randrange(3)):
        for name, chance in CHANCES.items():
            if rng.random() < chance * (0.4 if not folder and "model" in name else 1):
                names.append(f"{folder}/{name}".lstrip("/"))
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(json.dumps({"peft_type": "LORA", "r": 1, "revision": name}))


def outcome(path, config):
    """The origin of each file that would be read, or the error."""
    try:
        if sources.is_downloaded(path):
            with sources.download(path, config, SizeLimit(10**6, "the limit")) as folder:
                path = folder
        files = locate(path)
    except ValueError as error:
        return type(error).__name__, str(error).removeprefix("it is no folder here. In the Hub, ")
    paths = [files.config, files.weights, files.new_embeddings(), files.folder / "config.json"]
    paths += files.tokenizer_files().values()
    return "found", {
        p.name: json.loads(p.read_text())["revision"] for p in paths if p and p.exists()
    }


def test_every_source_picks_the_same_files(hub, tmp_path):
    config = EngineArgs(model="none", download_dir=str(tmp_path / "cache")).create_engine_config()
    kinds = Counter()
    for seed in range(100):
        write_tree(root := tmp_path / str(seed), random.Random(seed))
        hub.publish(f"org/{seed}", root)
        hub.requests.clear()
        hub.missing_status = 403 if seed % 2 else 404
        kind, result = expected = outcome(str(root), config.model)
        for path in f"org/{seed}", f"file://{root}":
            assert outcome(path, config.model) == expected, path
        # A config at the top is asked for before anything is listed.
        assert hub.downloads() - {CONFIG} == set(result.values() if kind == "found" else ()) - {
            CONFIG
        }
        kinds[result[CONFIG].count("/") if kind == "found" else kind] += 1
    assert kinds.keys() == {0, 1, 2, "ValueError", "LoRAAdapterNotFoundError"}
