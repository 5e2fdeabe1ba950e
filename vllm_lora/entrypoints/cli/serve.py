"""`vllm-lora serve`: its flags, from the command line and from a YAML file."""

import argparse
import dataclasses

from vllm_lora.engine.arg_utils import AsyncEngineArgs
from vllm_lora.engine.args.flags import add_flags, from_flags
from vllm_lora.entrypoints.cli.config import read_config
from vllm_lora.entrypoints.server.settings import ServerArgs
from vllm_lora.host.imports import quick_imports
from vllm_lora.utils import FlexibleArgumentParser

# Where the engine has an argument of the same name, the flag is the server's.
_SERVER_NAMES = frozenset(field.name for field in dataclasses.fields(ServerArgs))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model_tag", nargs="?", metavar="MODEL", help="A folder or a Hub id.")
    parser.add_argument("--config", metavar="FILE", help="YAML with flags. The command line wins.")
    _add_settings(parser)


def run(args: argparse.Namespace) -> int:
    engine_args, server_args = read_arguments(args)
    with quick_imports():
        from vllm_lora.entrypoints.server.launcher import serve

    return serve(engine_args, server_args)


def read_arguments(args: argparse.Namespace) -> tuple[AsyncEngineArgs, ServerArgs]:
    given = dict(vars(args))
    if args.model_tag and given.setdefault("model", args.model_tag) != args.model_tag:
        raise ValueError("Two models were given, as MODEL and as --model. Give one.")
    if args.config is not None:
        parser = FlexibleArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
        _add_settings(parser)
        given = read_config(args.config, parser) | given
    if not given.get("model"):
        raise ValueError("No model was given. Run `vllm-lora serve MODEL`, or pass --model.")
    server_args = from_flags(ServerArgs, given)
    engine_args = from_flags(AsyncEngineArgs, given, skip=_SERVER_NAMES)
    return engine_args, server_args.checked(has_lora=engine_args.enable_lora)


def _add_settings(parser: argparse.ArgumentParser) -> None:
    add_flags(parser.add_argument_group("server"), ServerArgs, defaults=False)
    engine = parser.add_argument_group("engine")
    add_flags(engine, AsyncEngineArgs, skip=_SERVER_NAMES, defaults=False)
