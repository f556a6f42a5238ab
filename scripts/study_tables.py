"""Rewrite the tables of docs/swarm/gsp-study.md from docs/results. Each table follows a comment that names it."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from runkit import Estimate, read_config, resolve
from runkit.sweep import Arm, Results, arms_of, runs_of
from swarm_app import SwarmConfig
from swarm_app.sweep import SwarmSweep

DOCS = Path(__file__).parent.parent / "docs"
PAGE = DOCS / "swarm" / "gsp-study.md"
SUCCESS, RETURN, TRAINED_ON = "eval/success_rate", "eval/return", "as trained"
FORMS = {SUCCESS: "+z.1%", RETURN: "+z,.0f"}
BYTES = "Bytes a robot a tick", "eval/bytes_heard", ".1f"
PREDICTORS = ("mlp", "recurrent", "attention")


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


def by_test(arms: list[Arm], tests: list[str]) -> str:
    return markdown({arm.label: [success(arm, test) for test in tests] for arm in arms}, tests)


def success(arm: Arm, test: str) -> str:
    return interval(arm.mean(test, SUCCESS))


def gain(arm: Arm, other: Arm, metric: str) -> str:
    return interval(arm.gain_over(other, TRAINED_ON, metric), FORMS[metric])


def results(arms: list[Arm], last_title: str, last_metric: str, form: str) -> str:
    rows = {
        arm.label: [
            success(arm, TRAINED_ON),
            interval(arm.mean(TRAINED_ON, RETURN), ",.0f"),
            mean(arm.mean(TRAINED_ON, "gsp/r2"), ".2f"),
            mean(arm.mean(TRAINED_ON, last_metric), form),
        ]
        for arm in arms
    }
    return markdown(rows, ["Success", "Return", "R²", last_title])


def gains(arms: list[Arm], metric: str) -> str:
    """Each form of GSP beside each arm without it, and beside itself with another value for its prediction."""
    forms, others = ([arm for arm in arms if (arm.label in PREDICTORS) == wanted] for wanted in (True, False))
    rows = {f"Over {other.label}": [gain(arm, other, metric) for arm in forms] for other in others}
    for ablation, title in {"zeroed": "Change if zeroed", "truth": "Change if true"}.items():
        rows[title] = [interval(arm.change_by(ablation, TRAINED_ON, metric), FORMS[metric]) for arm in forms]
    return markdown(rows, [arm.label for arm in forms])


def tuning(arms: list[Arm]) -> str:
    """The grid's first axis down, and the others across."""
    rows: dict[str, dict[str, str]] = {}
    for arm in arms:
        name, _, settings = arm.label.partition(", ")
        rows.setdefault(name, {})[settings] = mean(arm.mean(None, RETURN), ",.0f")
    return markdown({name: cells.values() for name, cells in rows.items()}, list(rows[name]))


def tables() -> dict[str, str]:
    arms, tests = read("gsp-study")
    heavy, _ = read("gsp-heavy-study")
    return {
        "results": results(arms, *BYTES),
        "success": gains(arms, SUCCESS),
        "return": gains(arms, RETURN),
        "tests": by_test(arms, tests[1:]),
        "tuning": tuning(read("gsp-tuning")[0]),
        "heavy_results": results(heavy, *BYTES),
        "heavy_success": gains(heavy, SUCCESS),
        "heavy_tuning": tuning(read("gsp-heavy-tuning")[0]),
        "variants": results(read("gsp-variants")[0], "Success if zeroed", f"{SUCCESS}_zeroed", ".1%"),
    }


def current_page() -> str:
    named = tables()
    page = PAGE.read_text(encoding="utf-8")
    return re.sub(r"(<!-- table: (\w+) -->\n)(\|.*\n)*", lambda found: found[1] + named[found[2]], page)


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
