"""Rewrite the tables of docs/swarm/gsp-study.md from docs/results. Each table follows a comment that names it."""

import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from runkit import Estimate, read_config, resolve
from runkit.sweep import Arm, Results, arms_of, runs_of
from swarm_app import SwarmConfig
from swarm_app.sweep import SwarmSweep

DOCS = Path(__file__).parent.parent / "docs"
PAGE = DOCS / "swarm" / "gsp-study.md"
SUCCESS, RETURN, TRAINED_ON = "eval/success_rate", "eval/return", "2 obstacles"

Cell = Callable[[Arm, str], str]


def read(name: str) -> tuple[list[Arm], list[str]]:
    folder = DOCS / "results" / name
    config = resolve(SwarmConfig, read_config(folder / "config.yaml"))
    return arms_of(runs_of(SwarmSweep(), config), Results(folder)), list(config.tests)


def mean(estimate: Estimate | None, form: str = ".1%") -> str:
    return format(estimate[0], form).removesuffix("%") if estimate else ""


def interval(estimate: Estimate | None, form: str = ".1%") -> str:
    if not estimate:
        return ""
    centre, low, high = (format(value, form).removesuffix("%") for value in estimate)
    return f"{centre} [{low}, {high}]"


def markdown(rows: Mapping[str, Iterable[str]], titles: list[str]) -> str:
    filled = {label: cells for label, each in rows.items() if any(cells := list(each))}
    lines = [["", *titles], ["---"] * (len(titles) + 1), *([label, *cells] for label, cells in filled.items())]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def by_test(arms: list[Arm], tests: list[str], cell: Cell) -> str:
    return markdown({arm.label: [cell(arm, test) for test in tests] for arm in arms}, tests)


def success(arm: Arm, test: str) -> str:
    return interval(arm.mean(test, SUCCESS))


def ablated(arm: Arm, test: str) -> str:
    means = [mean(arm.mean(test, SUCCESS + suffix)) for suffix in ("", "_zeroed", "_truth")]
    return " / ".join(means) if all(means) else ""


def on_the_trained_task(arms: list[Arm]) -> str:
    rows = {
        arm.label: [
            str(len(arm.values(TRAINED_ON, RETURN))),
            mean(arm.mean(TRAINED_ON, RETURN), ",.0f"),
            interval(arm.gain_over(arms[0], TRAINED_ON, RETURN), "+z,.0f"),
            interval(arm.change_by("zeroed", TRAINED_ON, RETURN), "+z,.0f"),
            interval(arm.change_by("truth", TRAINED_ON, RETURN), "+z,.0f"),
            mean(arm.mean(TRAINED_ON, "gsp/r2"), ".2f"),
            mean(arm.mean(TRAINED_ON, "eval/bytes_heard"), ".1f"),
        ]
        for arm in arms
    }
    titles = [
        "Seeds",
        "Return",
        "Gain over no-gsp",
        "Change if zeroed",
        "Change if true",
        "R²",
        "Bytes a robot a tick",
    ]
    return markdown(rows, titles)


def tables() -> dict[str, str]:
    arms, tests = read("gsp-study")
    variants, their_tests = read("gsp-variants")
    return {
        "success": by_test(arms, tests, success),
        "gain": by_test(arms, tests, lambda arm, test: interval(arm.gain_over(arms[0], test, SUCCESS), "+z.1%")),
        "return": on_the_trained_task(arms),
        "ablations": by_test(arms, tests, ablated),
        "variants": by_test(variants, their_tests, success),
    }


def current_page() -> str:
    named = tables()
    page = PAGE.read_text(encoding="utf-8")
    return re.sub(r"(<!-- table: (\w+) -->\n)(\|.*\n)*", lambda found: found[1] + named[found[2]], page)


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
