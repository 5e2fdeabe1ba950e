"""An adapter's own tokenizer, end token, chat template and added vocabulary."""

import gc
import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file
from tokenizers import pre_tokenizers, processors
from transformers import AutoTokenizer

from tests.support import (
    BOS,
    CHAT_TEMPLATE,
    CORPUS,
    EOS,
    VOCAB_SIZE,
    byte_level_tokenizer,
    copy_adapter,
    edit_json,
    greedy,
    save_adapter,
)
from tests.support.families import save_family
from tests.support.internals import store_of
from vllm_lora import LLM, SamplingParams

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

WEIGHTS = "adapter_model.safetensors"
TEMPLATE = "{% for m in messages %}<user>{{ m.content }}<end>\n{% endfor %}<bot>"
HELLO = [{"role": "user", "content": "the fox"}]
BASE_TOKENS = len(byte_level_tokenizer())


def chat_tokenizer(num_fillers=0):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens([f"<filler{index}>" for index in range(num_fillers)])
    tokenizer.add_tokens(["<user>", "<bot>"])
    tokenizer.add_special_tokens({"eos_token": "<end>"})
    tokenizer.chat_template = TEMPLATE
    return tokenizer


@pytest.fixture(scope="module")
def chatty(model, tmp_path_factory):
    """Its three tokens come after the base model's last row."""
    tokenizer, folder = chat_tokenizer(VOCAB_SIZE - BASE_TOKENS), tmp_path_factory.mktemp("chatty")
    tokenizer.save_pretrained(folder)
    targets = ["q_proj", "embed_tokens", "lm_head"]
    return save_adapter(model, folder, vocab_size=len(tokenizer), target_modules=targets)


def chat_ids(folder, **options):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    text = tokenizer.apply_chat_template(
        HELLO, add_generation_prompt=True, tokenize=False, **options
    )
    return tokenizer.encode(text, add_special_tokens=False)


def test_each_conversation_uses_its_adapters_template(llm, model, oracle, adapters, chatty):
    chosen = [chatty, None, adapters[0]]
    outputs = llm.chat([HELLO] * 3, greedy(), lora_request=chosen)
    assert [o.prompt_token_ids for o in outputs] == list(map(chat_ids, [chatty.path, model, model]))
    assert outputs[0].prompt_token_ids[0] == VOCAB_SIZE
    oracle.check(outputs, chosen)
    [output] = llm.chat(HELLO, greedy(1), lora_request=chatty, chat_template="{{ '<bot>' }}")
    assert output.prompt_token_ids == [VOCAB_SIZE + 1]
    assert len(llm.get_tokenizer(chatty)) == VOCAB_SIZE + 3
    assert llm.get_tokenizer(adapters[0]) is llm.get_tokenizer()


def test_added_tokens_are_written_and_stopped_at(llm, chatty):
    def forced(token, **fields):
        params = SamplingParams(max_tokens=2, logit_bias={token: 50}, logprobs=0, **fields)
        return llm.generate("a", params, lora_request=chatty)[0].outputs[0]

    sample = forced(VOCAB_SIZE + 1)
    assert sample.text == "<bot><bot>"
    assert sample.logprobs[0][VOCAB_SIZE + 1].decoded_token == "<bot>"
    assert VOCAB_SIZE + 1 not in forced(VOCAB_SIZE + 1, bad_words=["<bot>"]).token_ids
    for token, reason in (VOCAB_SIZE + 2, None), (EOS, EOS):
        sample = forced(token)
        assert (sample.token_ids, sample.finish_reason) == ([token], "stop")
        assert sample.stop_reason == reason


def test_another_end_token_alone_makes_it_the_adapters_own(model, adapters, tmp_path):
    base = shutil.copytree(model, tmp_path / "model")
    edit_json(base / "generation_config.json", eos_token_id=None)  # Only its tokenizer knows it.
    adapter, tokenizer = copy_adapter(adapters[0], tmp_path / "a"), byte_level_tokenizer()
    tokenizer.eos_token = "<s>"
    tokenizer.save_pretrained(adapter.path)
    llm = LLM(base, enable_lora=True)
    for token in BOS, EOS:
        [output] = llm.generate("a", SamplingParams(logit_bias={token: 50}), lora_request=adapter)
        assert output.outputs[0].token_ids == [token]


@pytest.mark.parametrize("keeps_vocabulary", [True, False])
def test_a_named_template_is_used_for_tools(llm, adapters, tmp_path, keeps_vocabulary):
    adapter, tokenizer = copy_adapter(adapters[0], tmp_path), byte_level_tokenizer()
    tokenizer.chat_template = {"default": CHAT_TEMPLATE, "tool_use": "{{ tools[0].name }}"}
    tokenizer.save_pretrained(tmp_path)
    if not keeps_vocabulary:
        (tmp_path / "tokenizer.json").unlink()
    [output] = llm.chat(HELLO, greedy(1), lora_request=adapter, tools=[{"name": "fox"}])
    assert output.prompt == "fox"


def test_training_settings_do_not_reach_prompts(llm, adapters, tmp_path):
    """An end token after every example, and a padding token that was given no row."""
    adapter, tokenizer = copy_adapter(adapters[0], tmp_path), byte_level_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", BOS), ("</s>", EOS)]
    )
    tokenizer.add_tokens([f"<filler{index}>" for index in range(VOCAB_SIZE - BASE_TOKENS)])
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.save_pretrained(tmp_path)
    assert AutoTokenizer.from_pretrained(tmp_path).encode("fox")[-1] == EOS
    own, base = llm.generate(["fox"] * 2, greedy(1), lora_request=[adapter, None])
    assert own.prompt_token_ids == base.prompt_token_ids
    with pytest.raises(ValueError, match=f"Token id {VOCAB_SIZE} .* out of range"):
        llm.generate("[PAD]", lora_request=adapter)


def test_the_models_type_chooses_the_class_as_for_the_base(tmp_path):
    """This layout names a class that transformers 5 overrules for the model's type."""
    model = save_family("phi3", tmp_path / "model")
    tokenizer = byte_level_tokenizer().backend_tokenizer
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    tokenizer.save(str(tmp_path / "model/tokenizer.json"))
    (tmp_path / "model/tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    adapter = save_adapter(model, tmp_path / "a")
    for path in Path(model).glob("tokenizer*"):
        shutil.copy(path, adapter.path)
    (tmp_path / "a/chat_template.jinja").write_text(TEMPLATE)
    llm = LLM(model, enable_lora=True)
    own, base = llm.generate(["quick fox"] * 2, greedy(1), lora_request=[adapter, None])
    assert own.prompt_token_ids == base.prompt_token_ids


def test_a_lone_sentencepiece_model(llm, adapters, tmp_path):
    sentencepiece = pytest.importorskip("sentencepiece")
    adapter = copy_adapter(adapters[0], tmp_path)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_prefix=tmp_path / "tokenizer",
        model_type="bpe",
        vocab_size=60,
        minloglevel=2,
    )
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    expected = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model")).encode("fox")
    [output] = llm.generate("fox", greedy(1), lora_request=adapter)
    assert output.prompt_token_ids[-len(expected) :] == expected


def as_windows_saves(folder):
    for path in [*folder.glob("tokenizer*.json"), *folder.glob("*.jinja")]:
        path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")


def as_settings_alone(folder):
    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    decoder = {token.pop("id"): token for token in added}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=decoder)
    (folder / "tokenizer.json").unlink()


def as_older_settings(folder):
    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    (folder / "added_tokens.json").write_text(json.dumps({t["content"]: t["id"] for t in added}))
    (folder / "special_tokens_map.json").write_text('{"eos_token": {"content": "<end>"}}')
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    for name in "tokenizer.json", "chat_template.jinja":
        (folder / name).unlink()


def without_settings(folder):
    (folder / "tokenizer_config.json").unlink()
    (folder / "special_tokens_map.json").write_text('{"eos_token": "<end>"}')


@pytest.mark.parametrize(
    "change", [as_windows_saves, as_settings_alone, as_older_settings, without_settings]
)
def test_forms_of_a_tokenizer_that_uses_spare_rows(llm, oracle, adapters, tmp_path, change):
    adapter = copy_adapter(adapters[0], tmp_path)
    chat_tokenizer().save_pretrained(tmp_path)
    expected = chat_ids(tmp_path)
    change(tmp_path)
    outputs = llm.chat(HELLO, greedy(3), lora_request=adapter)
    assert outputs[0].prompt_token_ids == expected and BASE_TOKENS in expected
    assert llm.get_tokenizer(adapter).eos_token == "<end>"
    assert len(llm.get_tokenizer()) == BASE_TOKENS
    oracle.check(outputs, adapters[:1])


def test_a_rewritten_template_is_picked_up(llm, adapters, tmp_path):
    adapter = copy_adapter(adapters[0], tmp_path)
    for index, word in enumerate(["fox", "dog"]):  # The first is still waiting for the second.
        (tmp_path / "chat_template.jinja").write_text("{{ '%s' }}" % word)  # noqa: UP031
        llm.llm_engine.add_request(f"held {index}", "a", greedy(1), lora_request=adapter)
        assert llm.get_tokenizer(adapter).chat_template == "{{ '%s' }}" % word  # noqa: UP031
    assert llm.chat(HELLO, greedy(1), lora_request=adapter)[0].prompt == "dog"


@pytest.mark.parametrize("template", ["{% if %}", "{{ 1 / 0 }}", "{{ messages[9].role }}"])
def test_a_broken_template_fails_only_chat(llm, oracle, adapters, tmp_path, template):
    adapter = copy_adapter(adapters[0], tmp_path)
    (tmp_path / "chat_template.jinja").write_text(template)
    with pytest.raises(ValueError, match="The chat template failed"):
        llm.chat(HELLO, lora_request=adapter)
    oracle.check(llm.generate("hello", greedy(3), lora_request=adapter), adapters[:1])


def test_tokenizers_are_shared_and_bounded(llm, adapters, tmp_path, monkeypatch):
    monkeypatch.setattr("vllm_lora.lora.peft_format.tokenizers._KEPT", 2)
    chosen = [copy_adapter(adapters[0], tmp_path / str(index)) for index in range(6)]
    for index, adapter in enumerate(chosen):
        (Path(adapter.path) / "chat_template.jinja").write_text(f"{{{{ {max(index, 1)} }}}}")
    assert llm.get_tokenizer(chosen[0]) is llm.get_tokenizer(chosen[1])
    for _ in range(2):
        prompts = [llm.chat(HELLO, greedy(1), lora_request=one)[0].prompt for one in chosen]
        assert prompts == list("112345")
        gc.collect()
        assert len(store_of(llm)._tokenizers._alive) == 2


def test_added_rows_with_no_tokenizer_get_a_warning(llm, chatty, tmp_path, caplog):
    llm.add_lora(chatty)
    assert not caplog.text
    adapter = copy_adapter(chatty, tmp_path)
    byte_level_tokenizer().save_pretrained(tmp_path)
    llm.add_lora(adapter)
    assert "no tokenizer that knows them" in caplog.text


def test_no_tokenizer_is_read_when_working_in_ids(make_llm, oracle, chatty):
    llm = make_llm(skip_tokenizer_init=True)
    outputs = llm.generate([VOCAB_SIZE + 1, 5], greedy(3), lora_request=chatty)
    oracle.check(outputs, [chatty])
    assert outputs[0].outputs[0].text == ""


@pytest.mark.parametrize("stops_short", [True, False])
def test_tokens_added_through_new_embeddings(llm, oracle, adapters, chatty, tmp_path, stops_short):
    """The form of vLLM's SQL adapter, against PEFT on the same adapter with whole tables."""
    tensors, rows = load_file(Path(chatty.path) / WEIGHTS), {}
    a, b = (
        "base_model.model.model.embed_tokens.lora_embedding_A",
        "base_model.model.lm_head.lora_B.weight",
    )
    if stops_short:
        tensors[a][:, VOCAB_SIZE:] = tensors[b][VOCAB_SIZE:] = 0
    whole, older = (
        copy_adapter(chatty, tmp_path / "whole"),
        copy_adapter(chatty, tmp_path / "older"),
    )
    save_file(tensors, tmp_path / "whole" / WEIGHTS)
    for side, module in (
        ("input_embeddings", "model.embed_tokens"),
        ("output_embeddings", "lm_head"),
    ):
        rows[side] = tensors.pop(f"base_model.model.{module}.base_layer.weight")[VOCAB_SIZE:]
    if stops_short:
        tensors[a], tensors[b] = tensors[a][:, :VOCAB_SIZE].contiguous(), tensors[b][:VOCAB_SIZE]
    save_file(tensors, tmp_path / "older" / WEIGHTS)
    save_file(rows, tmp_path / "older/new_embeddings.safetensors")
    outputs = llm.chat([HELLO] * 3, greedy(), lora_request=[older, adapters[0], None])
    assert VOCAB_SIZE + 2 in outputs[0].prompt_token_ids
    oracle.check(outputs, [whole, adapters[0], None])


def processor(template):
    return processors.TemplateProcessing(template, special_tokens=[("<s>", BOS), ("</s>", EOS)])


@pytest.fixture(scope="module")
def with_no_bos(model, tmp_path_factory):
    folder = shutil.copytree(model, tmp_path_factory.mktemp("no-bos") / "model")
    tokenizer = byte_level_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processor("$A")
    tokenizer.save_pretrained(folder)
    return LLM(folder, enable_lora=True)


@pytest.mark.parametrize("template", ["<s> $A", "<s> $A </s>", None])
def test_an_adapters_own_start_token(with_no_bos, oracle, adapters, tmp_path, template):
    adapter, tokenizer = copy_adapter(adapters[0], tmp_path), byte_level_tokenizer()
    expected = tokenizer.encode("the fox")
    if template:
        tokenizer.backend_tokenizer.post_processor = processor(template)
        tokenizer.save_pretrained(tmp_path)
    else:
        (tmp_path / "tokenizer_config.json").write_text('{"add_bos_token": true}')
    outputs = with_no_bos.generate(["the fox"] * 2, greedy(), lora_request=[adapter, None])
    assert [output.prompt_token_ids for output in outputs] == [expected, expected[1:]]
    oracle.check(outputs, [adapters[0], None])


def test_a_final_eos_is_dropped_where_there_is_no_start_token(with_no_bos, adapters, tmp_path):
    adapter, tokenizer = copy_adapter(adapters[0], tmp_path), byte_level_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processor("$A </s>")
    tokenizer.save_pretrained(tmp_path)
    assert with_no_bos.get_tokenizer(adapter) is with_no_bos.get_tokenizer()


def in_pipeline(change=lambda _: None, **settings):
    """transformers 4 takes some of tokenizer.json's settings from the config instead."""

    def apply(folder):
        content = json.loads((folder / "tokenizer.json").read_text())
        change(content)
        (folder / "tokenizer.json").write_text(json.dumps(content))
        decoder = {token.pop("id"): token for token in content["added_tokens"]}
        edit_json(folder / "tokenizer_config.json", added_tokens_decoder=decoder, **settings)

    return apply


WITH_THE_SAME_VOCABULARY = {
    "no start token": in_pipeline(lambda t: t.update(post_processor=None)),
    "normaliser": in_pipeline(lambda t: t.update(normalizer={"type": "Lowercase"})),
    "merges": in_pipeline(lambda t: t["model"]["merges"].clear()),
    "prefix space": in_pipeline(
        lambda t: t["pre_tokenizer"].update(add_prefix_space=True), add_prefix_space=True
    ),
    "stripping": in_pipeline(lambda t: t["added_tokens"][0].update(lstrip=True)),
    "split": in_pipeline(split_special_tokens=True),
    "bos_token": in_pipeline(bos_token="</s>"),
}


@pytest.mark.parametrize("name", WITH_THE_SAME_VOCABULARY)
def test_whatever_decides_ids_makes_it_the_adapters_own(llm, model, adapters, tmp_path, name):
    def ids(folder):
        return [AutoTokenizer.from_pretrained(folder).encode(text), chat_ids(folder)]

    adapter, text = copy_adapter(adapters[0], tmp_path), "The quick <s> fox"
    byte_level_tokenizer().save_pretrained(tmp_path)
    WITH_THE_SAME_VOCABULARY[name](tmp_path)
    outputs = llm.generate(text, greedy(1), lora_request=adapter)
    outputs += llm.chat(HELLO, greedy(1), lora_request=adapter)
    assert [output.prompt_token_ids for output in outputs] == ids(tmp_path) != ids(model)


def test_a_trainers_copy_costs_no_tokenizer(llm, model, adapters, tmp_path):
    adapter, tokenizer = copy_adapter(adapters[0], tmp_path), AutoTokenizer.from_pretrained(model)
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    tokenizer(["a", "the fox"], padding=True, truncation=True, max_length=2)
    tokenizer.save_pretrained(tmp_path)
    assert llm.get_tokenizer(adapter) is llm.get_tokenizer()


def test_settings_that_need_a_whole_tokenizer_are_refused(model, adapters, tmp_path):
    base = shutil.copytree(model, tmp_path / "model")
    edit_json(base / "tokenizer_config.json", add_prefix_space=False)
    adapter = copy_adapter(adapters[0], tmp_path / "a")
    (tmp_path / "a/tokenizer_config.json").write_text('{"add_prefix_space": true}')
    with pytest.raises(ValueError, match=r"add_prefix_space differs.*tokenizer\.json"):
        LLM(base, enable_lora=True).add_lora(adapter)


def test_a_copy_of_settings_that_the_base_overrules_changes_nothing(model, adapters, tmp_path):
    base = shutil.copytree(model, tmp_path / "model")
    edit_json(base / "tokenizer_config.json", add_bos_token=False)
    adapter = copy_adapter(adapters[0], tmp_path / "a")
    shutil.copy(base / "tokenizer_config.json", adapter.path)
    [output] = LLM(base, enable_lora=True).generate("fox", greedy(1), lora_request=adapter)
    assert output.prompt_token_ids == AutoTokenizer.from_pretrained(base).encode("fox")
