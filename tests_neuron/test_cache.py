"""A compiled model is reused exactly when nothing that shapes it has changed."""

import gc
import os
import shutil
from pathlib import Path

import pytest

from tests.support import Oracle, copy_adapter, save_adapter, save_model
from tests.support.families import rewrite_weights
from tests_neuron.support import DEVICE, check_traffic, start
from vllm_lora.lora.request import LoRARequest
from vllm_lora_neuron import nxdi_config
from vllm_lora_neuron.cache import Cache

SHARDED = {"save_sharded_checkpoint": True}  # The artifact then holds the weights.


def test_a_second_start_compiles_nothing(built, model, adapters, oracle, tmp_path):
    """Not even with other paths and names. The saved config would put these in another order."""
    start(model, adapters, {"skip_warmup": True, "output_logits": True})
    moved = shutil.copytree(model, tmp_path / "model", copy_function=shutil.copy)
    renamed = [
        LoRARequest(name, 1, copy_adapter(adapter, tmp_path / name).path)
        for name, adapter in zip("zyx", adapters, strict=True)
    ]
    llm = start(moved, renamed, {"output_logits": True, "skip_warmup": True})
    assert [len(one.compiled_to) for one in built] == [1, 0]
    check_traffic(llm, oracle, renamed)


def test_each_change_gets_its_own_artifact(built, nxdi, monkeypatch, model, adapters):
    def compiles(chosen=adapters, overrides=None, **settings):
        start(model, chosen, overrides, **settings)
        return bool(built[-1].compiled_to)

    assert compiles() and not compiles()
    assert compiles([]) and compiles(adapters[:2]) and compiles(adapters[::-1])
    assert compiles(overrides=DEVICE) and compiles(overrides={"context_encoding_buckets": [32, 64]})
    assert compiles(max_num_seqs=2) and compiles(max_model_len=32) and compiles(dtype="bfloat16")
    assert compiles(tensor_parallel_size=2) and compiles(hf_overrides={"rms_norm_eps": 0.1})
    nxdi.__version__ = "0.9.1"
    assert compiles()
    for name, value, matters in [
        ("NEURON_CC_FLAGS", "-O3", True),
        ("NEURON_PLATFORM_TARGET_OVERRIDE", "trn3", True),
        ("NEURON_ON_DEVICE_SAMPLING_DISABLED", "1", True),
        ("NEURON_RT_VISIBLE_CORES", "2-3", False),
    ]:
        monkeypatch.setenv(name, value)
        assert compiles() == matters
    monkeypatch.setattr("importlib.metadata.version", lambda _: "99")
    assert compiles() and not compiles()


def test_a_graph_without_logits_is_not_taken_for_the_default_one(built, monkeypatch, model, oracle):
    """A cache may hold an entry whose key does not mention `output_logits` at all."""
    whole = nxdi_config.neuron_keywords

    def leave_it_to_the_sdk(*arguments):
        return {key: value for key, value in whole(*arguments).items() if key != "output_logits"}

    with monkeypatch.context() as patch:
        patch.setattr(nxdi_config, "neuron_keywords", leave_it_to_the_sdk)
        start(model)
    check_traffic(start(model), oracle, [], scored=True)
    start(model, overrides={"output_logits": True})
    assert [len(one.compiled_to) for one in built] == [1, 1, 0]


@pytest.mark.parametrize("targets", [["q_proj"], ["q_proj", "lm_head"]])
def test_rewritten_weights_are_never_served_stale(nxdi, tmp_path, targets):
    model = save_model(tmp_path / "model")
    for seed, doubles in (0, False), (1, False), (1, True):
        if doubles:
            rewrite_weights(model, lambda w: {k: v * (1 + ("o_proj" in k)) for k, v in w.items()})
        adapters = [save_adapter(model, tmp_path / "adapter", seed, target_modules=targets)]
        check_traffic(start(model, adapters, SHARDED), Oracle(model), adapters)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_compile_that_breaks_off_leaves_nothing(built, monkeypatch, model, tmp_path, error):
    from neuronx_distributed_inference.models.model_base import NeuronBaseForCausalLM

    whole = NeuronBaseForCausalLM.compile

    def break_off(self, folder):
        whole(self, folder)
        [draft] = (tmp_path / "cache").iterdir()
        assert draft.name.startswith("partial-"), "visible before it is complete"
        raise error

    with monkeypatch.context() as patch, pytest.raises(error) as caught:
        patch.setattr(NeuronBaseForCausalLM, "compile", break_off)
        patch.setattr("tempfile.tempdir", str(tmp_path))
        start(model)
    assert os.listdir(tmp_path / "cache") == []
    [logs] = tmp_path.glob("vllm-lora-compiler-*")
    assert str(logs) in caught.value.__notes__[0]
    assert "BASE_COMPILE_WORK_DIR" not in os.environ


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("")])
@pytest.mark.parametrize("pattern", ["model.pt", "*.safetensors", "manifest.json"])
def test_a_damaged_entry_is_made_again(built, model, oracle, tmp_path, damage, pattern):
    adapters = [save_adapter(model, tmp_path / "adapter", target_modules=["q_proj", "lm_head"])]
    start(model, adapters, SHARDED)
    for path in (tmp_path / "cache").rglob(pattern):
        damage(path)
    check_traffic(start(model, adapters, SHARDED), oracle, adapters)
    assert built[1].compiled_to and built[1].loaded_from == built[0].loaded_from


def test_of_two_that_build_at_once_the_first_to_finish_wins():
    def slow(folder):
        (folder / "proof").write_text("slow")
        Cache().entry("same", lambda other: (other / "proof").write_text("quick"))

    entry = Cache().entry("same", slow)
    assert (entry / "proof").read_text() == "quick"
    assert list(entry.parent.iterdir()) == [entry]


def test_where_the_cache_lies(built, monkeypatch, model, tmp_path):
    monkeypatch.setenv("NEURON_COMPILED_ARTIFACTS", str(Path(model, "config.json")))
    with pytest.raises(ValueError, match="Set NEURON_COMPILED_ARTIFACTS"):
        start(model)
    monkeypatch.delenv("NEURON_COMPILED_ARTIFACTS")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    start(model)
    assert Path(built[-1].loaded_from).parent == tmp_path / "vllm-lora/neuron"


def test_staged_files_go_with_the_engine(nxdi, monkeypatch, model, adapters, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    llm = start(model, adapters)
    assert len(os.listdir(scratch)) == 1
    del llm
    gc.collect()
    assert os.listdir(scratch) == []
