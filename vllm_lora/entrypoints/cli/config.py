"""The other ways to give `serve` its flags: a YAML file, and vLLM's short and dotted forms.

Errors quote no line of the file, which may hold a key.
"""

import argparse
import json
import re
from collections.abc import Sequence
from typing import Any

from vllm_lora.engine.args.flags import json_or_text
from vllm_lora.storage.text import read_text

_YES, _NO = ("true", "yes", "on", "1"), ("false", "no", "off", "0")
_SHORT = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-dpa": "--data-parallel-address",
    "-dpb": "--data-parallel-backend",
    "-dpe": "--data-parallel-external-lb",
    "-dph": "--data-parallel-hybrid-lb",
    "-dpl": "--data-parallel-size-local",
    "-dpm": "--data-parallel-multi-port-external-lb",
    "-dpn": "--data-parallel-rank",
    "-dpp": "--data-parallel-rpc-port",
    "-dpr": "--data-parallel-start-rank",
    "-dcp": "--decode-context-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-n": "--nnodes",
    "-r": "--node-rank",
    "-q": "--quantization",
    "-O": "--optimization-level",
    "-sc": "--speculative-config",
    "-cc": "--compilation-config",
    "-ac": "--attention-config",
    "-dc": "--diffusion-config",
    "--device-memory-utilization": "--gpu-memory-utilization",
}
_FLAG = re.compile(r"(?P<name>--?[A-Za-z][\w-]*)(?P<keys>(\.[\w-]+)*)(=(?P<value>.*))?", re.DOTALL)


def read_config(path: str, parser: argparse.ArgumentParser) -> dict[str, Any]:
    """The settings in a --config file. `parser` must set no defaults, and raise its errors."""
    import yaml

    text, where = read_text(path, "--config"), f"--config {path!r}"
    try:
        # Nodes keep repeated keys, and spellings: YAML's values make a number of 0123.
        document = yaml.compose(text, yaml.SafeLoader)
        entries = list(document.value) if isinstance(document, yaml.MappingNode) else []
        values = document and yaml.constructor.SafeConstructor().construct_document(document)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise ValueError(f"{where} is not valid YAML{place}.") from None
    if not isinstance(values, dict) or values.keys() != {key.value for key, _ in entries}:
        raise ValueError(f"{where} must hold lines of the form `flag-name: value`.")
    flags = [_flag(key.value) for key, _ in entries]
    settings = argparse.Namespace()
    for flag, (key, node) in zip(flags, entries, strict=True):
        name = key.value
        if flags.count(flag) > 1:
            raise ValueError(f"{where} sets {name!r} twice. Keep one.")
        try:
            words = (_switch if _is_switch(parser, flag) else _with_values)(
                flag, values[name], node
            )
            _, unknown = parser.parse_known_args(words, settings)
        except (argparse.ArgumentError, TypeError) as error:
            raise ValueError(f"{where}, at {name!r}: {error}.") from None
        if unknown:
            raise ValueError(f"{where} sets {name!r}, which is no flag of `vllm-lora serve`.")
        if len(words) > 1 and not isinstance(getattr(settings, flag[2:].replace("-", "_")), list):
            raise ValueError(f"{where} gives a list for {name!r}, which takes one value.")
    return vars(settings)


def _flag(name: str) -> str:
    return "--" + name.strip().lstrip("-").replace("_", "-")


def _is_switch(parser: argparse.ArgumentParser, flag: str) -> bool:
    try:
        return not parser.parse_known_args([flag])[1]
    except argparse.ArgumentError:
        return False


def _switch(flag: str, value: Any, node: Any) -> list[str]:
    if value is None:
        return []
    if (spelling := str(node.value).lower()) not in (*_YES, *_NO):
        raise TypeError("it must be true or false")
    opposite = "--" + (flag[5:] if flag.startswith("--no-") else f"no-{flag[2:]}")
    return [flag if spelling in _YES else opposite]


def _with_values(flag: str, value: Any, node: Any) -> list[str]:
    if value is None or value == []:
        if flag.startswith("--api-key"):  # Taking it as unset would open the server to all.
            raise TypeError("it is empty")
        return []
    pairs = zip(value, node.value, strict=True) if isinstance(value, list) else [(value, node)]
    return [f"{flag}={n.value if isinstance(n.value, str) else json.dumps(v)}" for v, n in pairs]


def spelled_out(words: Sequence[str]) -> list[str]:
    """Expand short and dotted flags: `-sc.k 1` becomes `--speculative-config={"k": 1}`."""
    result: list[str] = []
    objects: dict[str, dict[str, Any]] = {}
    rest = iter(words)
    for word in rest:
        found = _FLAG.fullmatch(re.sub(r"^-O(?=\d$)", "-O=", word))
        if not found:
            result.append(word)
            continue
        name, value = _SHORT.get(found["name"], found["name"]).replace("_", "-"), found["value"]
        if found["keys"]:
            value = next(rest, None) if value is None else value
            if value is None or value.startswith("--"):
                raise ValueError(f"{name}{found['keys']} needs a value.")
            _set(objects.setdefault(name, {}), found["keys"][1:].split("."), value, name)
        else:
            result.append(word if found["name"] not in _SHORT else name + (found[4] or ""))
    for name in objects.keys() & {word.partition("=")[0].replace("_", "-") for word in result}:
        raise ValueError(f"{name} is given both whole and key by key. Give one form.")
    return result + [f"{name}={json.dumps(fields)}" for name, fields in objects.items()]


def _set(fields: dict[str, Any], keys: list[str], value: str, flag: str) -> None:
    for key in keys[:-1]:
        if not isinstance(fields := fields.setdefault(key, {}), dict):
            raise ValueError(f"{flag} has both a value for {key!r} and keys under it. Give one.")
    fields[keys[-1]] = json_or_text(value)
