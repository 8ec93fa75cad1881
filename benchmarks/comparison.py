"""Measures several folders of source in alternating rounds, each alone, and prints their figures side by side."""

import argparse
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from statistics import median

Figure = tuple[str, float | str]
"""A name with its unit, and a value."""


def comparison_parser(description: str, rounds: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "sources",
        nargs="*",
        type=_source,
        default=[_source(".")],
        metavar="[NAME=]FOLDER",
        help="checkouts of Muntin, by default this one; ratios are to the first",
    )
    parser.add_argument("--rounds", type=int, default=rounds, help="the table gives the median of this many")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every round's figures here")
    return parser


def _source(text: str) -> tuple[str, Path]:
    name, _, folder = text.rpartition("=")
    if not Path(folder, "deploy", "serve.yaml").exists():
        raise argparse.ArgumentTypeError(f"{folder} is not a checkout of Muntin")
    return name or folder, Path(folder).resolve()


def compare(options: argparse.Namespace, measure: Callable[[Path], Iterable[Figure]]) -> None:
    """Print each figure as it comes, and then the table. Every second round goes in reverse, which cancels drift."""
    results: dict[str, dict[str, list]] = {}
    for index in range(options.rounds):
        for source, folder in options.sources[:: -1 if index % 2 else 1]:
            print(f"Round {index + 1} of {source}", flush=True)
            for name, value in measure(folder):
                print(f"  {name}: {_show(value)}", flush=True)
                results.setdefault(name, {}).setdefault(source, []).append(value)
    if options.json:
        options.json.write_text(json.dumps(results, indent=2))
    print(f"\n{table(results, sources=[source for source, _ in options.sources])}")


def by_role(name: str, amounts: Counter[str], scale: float) -> Iterator[Figure]:
    """Yield a total and then its parts, largest first."""
    yield name, scale * amounts.total()
    for role, amount in amounts.most_common():
        yield f"{name}, {role}", scale * amount


def table(results: dict[str, dict[str, list]], sources: list[str]) -> str:
    """Lay out the median of each figure by source, and its ratio to the first source's."""
    rows = [["", *sources, *(f"{source}/{sources[0]}" for source in sources[1:])]]
    for name, rounds in results.items():
        first, *others = values = [_summary(rounds.get(source, ["-"])) for source in sources]
        rows.append([name, *map(_show, values), *(_ratio(value, first) for value in others)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _summary(values: list) -> float | str:
    if any(isinstance(value, str) for value in values):
        return " | ".join(dict.fromkeys(map(_show, values)))
    return median(values)


def _ratio(value: float | str, base: float | str) -> str:
    return "" if isinstance(value, str) or isinstance(base, str) or not base else f"{value / base:.2f}"


def _show(value: float | str) -> str:
    if isinstance(value, str):
        return value
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.2f}"
