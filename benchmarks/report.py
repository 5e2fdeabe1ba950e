"""Results are printed as Markdown, ready for the docs."""

from collections.abc import Iterable


def print_table(header: list[str], rows: Iterable[list[str]]) -> None:
    """Each row appears as soon as it is known."""
    print("| " + " | ".join(header) + " |\n" + "| --- " * len(header) + "|")
    for row in rows:
        print("| " + " | ".join(row) + " |", flush=True)
    print()
