"""The report's samples, and the held-out prompts that were won and lost. `sample_browser.js` filters them."""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import partial
from itertools import combinations
from math import isclose
from pathlib import Path
from statistics import fmean
from typing import Any

from markupsafe import Markup

from relax_app.sample_pool import SamplePool, StepFiles
from relax_app.sample_rows import previewed_rows, shown_rows
from relax_app.sample_table import table_row
from runkit import EVALUATIONS, SAMPLES, SavedRun, Section, sample_steps, template

Scores = dict[str, dict[int, dict[str, float]]]
"""For each evaluation set and step, each prompt's mean reward."""

# Training and evaluation each get this many rows and bytes.
_MOST_ROWS, _MOST_BYTES = 4000, 4_000_000
_MOST_STEPS, _MOST_EVALUATIONS = 500, 16


def sample_sections(run: SavedRun) -> list[Section]:
    logged = {row["step"] for row in run.metrics}
    training, evaluations = (
        StepFiles(run.path, directory, [step for step in sample_steps(run.path, directory) if step in logged], most)
        for directory, most in ((SAMPLES, _MOST_STEPS), (EVALUATIONS, _MOST_EVALUATIONS))
    )
    if not (training.steps or evaluations.steps):
        return []
    # Only a few samples of a step have previews of their media, so the ends of the run keep those.
    ends = {*training.steps[:1], *training.steps[-1:]}
    featured = {row["prompt_id"] for step in ends for row in previewed_rows(training.read(step))}
    scores = _scores(evaluations)
    trained, training_note = _fill(run.path, training, "Training", dict.fromkeys(featured, 0), {})
    evaluated, evaluation_note = _fill(run.path, evaluations, "Evaluation", _ranks(scores), scores)
    rows = [html for _, html in sorted(evaluated + trained, key=lambda row: -row[0])]
    changes = {name: counts for name, by_step in scores.items() if (counts := _changes(by_step))}
    page: Any = template("samples.html.jinja", "relax_app").module
    notes = list(filter(None, [training_note, evaluation_note]))
    return [
        *([Section("Held-out prompts won and lost", page.changes(json.dumps(changes)))] if changes else []),
        Section("Samples", page.samples(rows, notes)),
    ]


def _fill(
    run: Path, files: StepFiles, title: str, ranks: Mapping[str, int], scores: Scores
) -> tuple[list[tuple[int, Markup]], str]:
    """The rows that fit, each with its step, and a note of what was left out."""
    pool, read = SamplePool(_MOST_ROWS, _MOST_BYTES, lambda prompt: ranks.get(prompt, 2)), 0
    for step, rows in files:
        read += len(rows)
        for row in shown_rows(rows):
            mean = scores.get(row.get("set", ""), {}).get(step, {}).get(row["prompt_id"])
            pool.offer(row["prompt_id"], step, partial(table_row, run, step, row, mean))
    if not files.steps:
        return [], ""
    kept, steps, stored = pool.rows, len(files.steps), len(files.stored)
    note = f"{title}: {'all' if len(kept) == read else f'{len(kept):,} of the'} {read:,} samples of "
    note += f"{steps:,} step(s)." if steps == stored else f"{steps:,} evenly spread steps, out of {stored:,}."
    if len(kept) < read or steps < stored:
        note += f" The rest are left out here, and are in {files.directory}/."
    if files.damaged:
        note += f" The files of {len(files.damaged)} step(s) are damaged, such as step {min(files.damaged)}."
    return kept, note


def _scores(files: StepFiles) -> Scores:
    scores: Scores = defaultdict(dict)
    for step in files.steps:
        # The branches of a trajectory share its reward, so it counts once.
        trajectories = {(row.get("set", ""), row["group"], row["trajectory"]): row for row in files.read(step)}
        rewards = defaultdict(list)
        for (name, _, _), row in trajectories.items():
            if row.get("reward") is not None:
                rewards[name, row["prompt_id"]].append(row["reward"])
        for (name, prompt), own in rewards.items():
            scores[name].setdefault(step, {})[prompt] = fmean(own)
    return dict(scores)


def _outcomes(before: Mapping[str, float], after: Mapping[str, float]) -> dict[str, str]:
    """A prompt that either evaluation did not score has none."""
    gains = {prompt: after[prompt] - before[prompt] for prompt in before.keys() & after.keys()}
    return {
        prompt: "same" if isclose(gain, 0, abs_tol=1e-9) else "won" if gain > 0 else "lost"
        for prompt, gain in gains.items()
    }


def _changes(by_step: Mapping[int, Mapping[str, float]]) -> list[list[int]]:
    """For each two steps: those, and how many of all the prompts were won, were lost and stayed the same."""
    counts = {pair: Counter(_outcomes(*map(by_step.__getitem__, pair)).values()) for pair in combinations(by_step, 2)}
    return [[*pair, each["won"], each["lost"], each["same"]] for pair, each in counts.items()]


def _ranks(scores: Scores) -> dict[str, int]:
    """The prompts that changed between the first and the last evaluation come first, then those that ever did."""
    ranks: dict[str, int] = {}
    for first, *later in (by_step.values() for by_step in scores.values()):
        for index, after in enumerate(later, start=1):
            changed = [prompt for prompt, outcome in _outcomes(first, after).items() if outcome != "same"]
            ranks |= dict.fromkeys(changed, int(index < len(later)))
    return ranks
