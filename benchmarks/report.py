"""Print results as Markdown, and describe the processor."""

import platform
from collections.abc import Iterable
from pathlib import Path


def print_table(header: list[str], rows: Iterable[list[str]]) -> None:
    """Print a Markdown table, each row as soon as it is known."""
    print("| " + " | ".join(header) + " |\n" + "| --- " * len(header) + "|")
    for row in rows:
        print("| " + " | ".join(row) + " |", flush=True)
    print()


def processor() -> str:
    fields = _processor_fields()
    name = fields.get("model name") or platform.processor() or platform.machine()
    return f"{name} (family {fields['cpu family']})" if "cpu family" in fields else name


def has_bfloat16() -> bool:
    """Whether the CPU has bfloat16 instructions. Without them it is far slower than float32."""
    fields = _processor_fields()
    features = fields.get("flags", fields.get("Features", "")).split()
    return not {"avx512_bf16", "amx_bf16", "bf16"}.isdisjoint(features)


def _processor_fields() -> dict[str, str]:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return {key.strip(): value.strip() for key, _, value in (s.partition(":") for s in lines)}
