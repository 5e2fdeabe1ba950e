"""The `vllm-lora` command."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Sequence

from vllm_lora.config import LoraModule
from vllm_lora.engine.arg_utils import EngineArgs
from vllm_lora.engine.args.flags import add_flags, from_flags
from vllm_lora.entrypoints.cli import serve
from vllm_lora.entrypoints.cli.config import spelled_out
from vllm_lora.exceptions import GenerationError
from vllm_lora.host.imports import quick_imports
from vllm_lora.platforms.registry import survey
from vllm_lora.sampling_params import SamplingParams
from vllm_lora.utils import FlexibleArgumentParser
from vllm_lora.version import __version__

_BASE_LABEL = "base"


def main(argv: Sequence[str] | None = None) -> int:
    try:
        args = _parse(sys.argv[1:] if argv is None else list(argv))
        return args.run(args) or 0
    except (ValueError, GenerationError) as error:
        print(f"vllm-lora: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _parse(words: list[str]) -> argparse.Namespace:
    parser = _parser()
    if words[:1] != ["serve"]:
        return parser.parse_args(words)
    args, unknown = parser.parse_known_args(spelled_out(words))
    if unknown:  # A value may be a key, so none is shown.
        flags = [word.partition("=")[0].split()[0] for word in unknown if word.startswith("-")]
        parser.error(f"unrecognized arguments: {' '.join(flags) or 'a value that follows no flag'}")
    return args


def _parser() -> argparse.ArgumentParser:
    parser = FlexibleArgumentParser(
        prog="vllm-lora", description="One base model, many LoRA adapters, one batch."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, dest="command")

    summary = "Serve a model and its adapters over HTTP, with OpenAI's API."
    server = commands.add_parser("serve", help=summary, description=summary, allow_abbrev=False)
    server.set_defaults(run=serve.run)
    serve.add_arguments(server)

    summary = "Answer a prompt with the base model and with each adapter, in one batch."
    # No abbreviations: a later flag could make one that works today ambiguous.
    generate = commands.add_parser(
        "generate", help=summary, description=summary, allow_abbrev=False
    )
    generate.set_defaults(run=_generate)
    generate.add_argument("model", metavar="MODEL", help="A folder or a Hugging Face Hub id.")
    generate.add_argument(
        "--lora",
        action="extend",
        nargs="+",
        default=[],
        type=_name_and_path,
        metavar="NAME=PATH",
        help="An adapter's label, and its folder, Hub id or s3:// address. Repeat for more.",
    )
    generate.add_argument(
        "--prompt", action="append", required=True, metavar="TEXT", help="Repeat for more."
    )
    generate.add_argument("--chat", action="store_true", help="Apply the model's chat template.")
    generate.add_argument("--max-tokens", type=int, default=64, metavar="N", help="Default: 64.")
    generate.add_argument("--temperature", type=float, default=0, help="Default: 0, greedy.")
    add_flags(generate.add_argument_group("engine"), EngineArgs, skip=("model",))

    summary = "Show an adapter's ranks, targets, features and size, and whether it can be served."
    inspect = commands.add_parser("inspect", help=summary, description=summary, allow_abbrev=False)
    inspect.set_defaults(run=_inspect)
    inspect.add_argument("adapter", metavar="ADAPTER", help="A folder, Hub id or s3:// address.")
    inspect.add_argument("--model", help="Check it against this model, whose weights are not read.")
    inspect.add_argument("--tokenizer", help="The model's tokenizer, if it is elsewhere.")
    inspect.add_argument("--skip-tokenizer-init", action="store_true", help="Check no tokenizer.")
    inspect.add_argument("--json", action="store_true", help="Print one JSON object.")

    summary = "Show which platforms are available here, and why the rest are not."
    commands.add_parser("platforms", help=summary, description=summary).set_defaults(run=_platforms)
    return parser


def _name_and_path(text: str) -> LoraModule:
    name, _, path = text.partition("=")
    if not name or not path:
        raise argparse.ArgumentTypeError(f"expected NAME=PATH, got {text!r}")
    return LoraModule(name, path)


def _generate(args: argparse.Namespace) -> None:
    with quick_imports():
        from vllm_lora.entrypoints.llm import LLM

    if len(dict(args.lora)) < len(args.lora):
        raise ValueError("--lora names must differ from each other.")
    params = SamplingParams(temperature=args.temperature, max_tokens=args.max_tokens)
    # Preregistered, because Neuron serves no others.
    args.lora_modules = [*(args.lora_modules or ()), *args.lora]
    args.enable_lora = args.enable_lora or bool(args.lora_modules)
    engine_args = from_flags(EngineArgs, vars(args))
    if (lora := engine_args.create_engine_config().lora) and _BASE_LABEL in dict(lora.modules):
        raise ValueError(f"{_BASE_LABEL!r} labels the base model's answer. Rename that adapter.")
    llm = LLM.from_engine_args(engine_args)
    registered = llm.llm_engine.lora_manager.preregistered
    labels, adapters = [_BASE_LABEL, *registered], [None, *registered.values()]

    prompts = [prompt for prompt in args.prompt for _ in adapters]
    per_prompt = adapters * len(args.prompt)
    if args.chat:
        conversations = [[{"role": "user", "content": prompt}] for prompt in prompts]
        outputs = llm.chat(conversations, params, use_tqdm=False, lora_request=per_prompt)
    else:
        outputs = llm.generate(prompts, params, use_tqdm=False, lora_request=per_prompt)
    for index, (prompt, output) in enumerate(zip(prompts, outputs, strict=True)):
        if len(args.prompt) > 1 and output.lora_request is None:
            print(f"\n> {prompt}" if index else f"> {prompt}")
        print(f"[{labels[index % len(labels)]}] {output.outputs[0].text}")


def _inspect(args: argparse.Namespace) -> int:
    from vllm_lora.lora.inspection import inspect_adapter

    config = EngineArgs(
        args.model or "none",
        tokenizer=args.tokenizer,
        skip_tokenizer_init=args.skip_tokenizer_init,
        enable_lora=True,
    ).create_engine_config()
    report = inspect_adapter(args.adapter, config, has_model=bool(args.model))
    fields = dataclasses.asdict(report)
    if args.json:
        print(json.dumps(fields, indent=2))
    else:
        problem, warnings = fields.pop("problem"), fields.pop("warnings")
        unchecked = "" if args.model else ", as far as can be told without --model"
        del fields["servable"]
        verdict = "servable", f"no: {problem}" if problem else f"yes{unchecked}"
        for name, value in *fields.items(), *(("warning", one) for one in warnings), verdict:
            if value not in (None, []):
                text = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
                print(f"{name.replace('_', ' '):<16}{text if text.isprintable() else repr(text)}")
    return 0 if report.servable else 1


def _platforms(args: argparse.Namespace) -> None:
    platforms = list(survey())
    default = next((name for name, problem in platforms if problem is None), None)
    width = max(len(name) for name, _ in platforms)
    for name, problem in platforms:
        status = f"unavailable: {problem}" if problem else "available"
        print(f"{name:<{width}}  {status}{' (chosen by device=auto)' if name == default else ''}")
