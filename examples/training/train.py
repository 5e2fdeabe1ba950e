"""Train one example adapter, save it, and score the saved copy on held-out prompts."""

import argparse
import json
import random
from dataclasses import dataclass
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedTokenizerBase,
    get_linear_schedule_with_warmup,
)

BASE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DATA_DIR = Path(__file__).parent / "data"
ADAPTERS_DIR = Path(__file__).parent.parent / "adapters"
SEED = 0
BATCH_SIZE = 8
LEARNING_RATE = 2e-3
MAX_ANSWER_TOKENS = 56


@dataclass(frozen=True)
class Recipe:
    task: str
    rank: int
    targets: tuple[str, ...]
    steps: int


@dataclass(frozen=True)
class Example:
    prompt: str
    answer: str


ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
MLP = ("gate_proj", "up_proj", "down_proj")
# Ranks and targets differ so that the demo mixes adapter shapes in one batch.
RECIPES = (
    Recipe("sql", 8, ATTENTION, steps=200),
    Recipe("json", 4, ("q_proj", "v_proj", "o_proj", "up_proj", "down_proj"), steps=160),
    Recipe("route", 2, ATTENTION + MLP, steps=200),
)


def load_examples(task: str, split: str) -> list[Example]:
    lines = (DATA_DIR / f"{task}.jsonl").read_text(encoding="utf-8").splitlines()
    rows = map(json.loads, lines)
    return [Example(row["prompt"], row["answer"]) for row in rows if row["split"] == split]


def render(tokenizer: PreTrainedTokenizerBase, example: Example, chat: bool) -> Example:
    """Return the exact text the model reads and the exact text it should write."""
    answer = example.answer + tokenizer.eos_token
    if not chat:
        return Example(example.prompt, "\n" + answer)
    messages = [{"role": "user", "content": example.prompt}]
    prompt = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    return Example(prompt, answer)


def answer_loss(
    model: PeftModel, tokenizer: PreTrainedTokenizerBase, batch: list[Example]
) -> torch.Tensor:
    prompts = tokenizer([example.prompt for example in batch]).input_ids
    answers = tokenizer([example.answer for example in batch]).input_ids
    pairs = list(zip(prompts, answers, strict=True))
    width = max(len(prompt) + len(answer) for prompt, answer in pairs)
    # Causal attention never looks at padding on the right, so no mask is needed.
    tokens = torch.zeros(len(batch), width, dtype=torch.long)
    is_answer = torch.zeros(len(batch), width, dtype=torch.bool)
    for row, (prompt, answer) in enumerate(pairs):
        end = len(prompt) + len(answer)
        tokens[row, :end] = torch.tensor(prompt + answer)
        is_answer[row, len(prompt) : end] = True

    llama = model.get_base_model()
    with torch.autocast("cpu", dtype=torch.bfloat16):
        hidden = llama.model(tokens[:, :-1], use_cache=False).last_hidden_state
        # The vocabulary projection is costly, so only answer positions go through it.
        logits = llama.lm_head(hidden[is_answer[:, 1:]])
    return torch.nn.functional.cross_entropy(logits.float(), tokens[is_answer])


def train(recipe: Recipe, tokenizer: PreTrainedTokenizerBase) -> PeftModel:
    torch.manual_seed(SEED)
    rng = random.Random(SEED)
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=recipe.rank,
        lora_alpha=2 * recipe.rank,
        target_modules=list(recipe.targets),
    )
    base = AutoModelForCausalLM.from_pretrained(BASE_MODEL, dtype=torch.bfloat16)
    model = get_peft_model(base, config).train()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=LEARNING_RATE, fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, recipe.steps // 20, recipe.steps)

    examples = load_examples(recipe.task, "train")
    for step in range(1, recipe.steps + 1):
        # One form per batch: raw prompts are not padded to the length of chat prompts.
        chat = step % 2 == 0
        batch = [render(tokenizer, example, chat) for example in rng.sample(examples, BATCH_SIZE)]
        loss = answer_loss(model, tokenizer, batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % 20 == 0:
            print(f"{recipe.task} step {step}/{recipe.steps} loss {loss.item():.4f}", flush=True)
    return model


def count_exact_matches(
    model: PeftModel, tokenizer: PreTrainedTokenizerBase, examples: list[Example]
) -> int:
    prompts = [example.prompt for example in examples]
    inputs = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
    outputs = model.generate(**inputs, do_sample=False, max_new_tokens=MAX_ANSWER_TOKENS)
    texts = tokenizer.batch_decode(outputs[:, inputs.input_ids.shape[1] :])
    # Expected answers end with EOS, so only padding can follow a matching prefix.
    return sum(
        text.startswith(example.answer) for text, example in zip(texts, examples, strict=True)
    )


def main() -> None:
    recipes = {recipe.task: recipe for recipe in RECIPES}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=recipes)
    task = parser.parse_args().task

    tokenizer = AutoTokenizer.from_pretrained(BASE_MODEL)
    folder = ADAPTERS_DIR / task
    train(recipes[task], tokenizer).to(torch.bfloat16).save_pretrained(folder)
    (folder / "README.md").unlink()  # PEFT's model card is an unfilled template.

    base = AutoModelForCausalLM.from_pretrained(BASE_MODEL, dtype=torch.float32)
    saved = PeftModel.from_pretrained(base, folder)
    held_out = load_examples(task, "held_out")
    for form in ("chat", "raw"):
        examples = [render(tokenizer, example, chat=form == "chat") for example in held_out]
        matches = count_exact_matches(saved, tokenizer, examples)
        print(f"{task} held-out exact match, {form}: {matches}/{len(examples)}", flush=True)


if __name__ == "__main__":
    main()
