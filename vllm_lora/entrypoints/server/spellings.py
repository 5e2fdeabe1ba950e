"""vLLM's other ways to write a flag of `serve`, spelled out."""

import json
import re
from collections.abc import Sequence
from typing import Any

from vllm_lora.engine.flags import json_or_text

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


def spelled_out(words: Sequence[str]) -> list[str]:
    """`-sc.method ngram` becomes `--speculative-config={"method": "ngram"}`."""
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
