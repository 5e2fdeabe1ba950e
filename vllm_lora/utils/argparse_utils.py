"""An argument parser that reads `--max_loras` as `--max-loras`, at vLLM's import path."""

import argparse
import sys
from typing import Any


class FlexibleArgumentParser(argparse.ArgumentParser):
    def add_argument(self, *names: str, **options: Any) -> argparse.Action:
        return super().add_argument(*map(_with_dashes, names), **options)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        words = sys.argv[1:] if args is None else args
        return super().parse_known_args([_with_dashes(word) for word in words], namespace)


def _with_dashes(word: str) -> str:
    flag, equals, value = word.partition("=")
    is_flag = flag.startswith("--") and " " not in flag
    return flag.replace("_", "-") + equals + value if is_flag else word
