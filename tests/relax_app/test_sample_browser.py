"""The report's samples and held-out prompts, as Chromium shows and filters them."""

import re
import shutil
from collections import Counter
from pathlib import Path

import pytest

from browser import HOSTILE, needs_chromium, opened
from relax_app import sample_browser
from relax_app.report import write_run_report
from run_folders import new_run
from runkit import EVALUATIONS

HELD_OUT = {0: [0, 0, 1, 1], 2: [1, 0, 1, 1], 4: [1, 1, 0, 1]}


def row(prompt, trajectory=0, **fields):
    given = {"prompt": f"question {prompt}", "response": "reply", "reward": 0.0, "status": "completed", "source": "a"}
    return given | {"prompt_id": f"id{prompt}", "group": prompt, "trajectory": trajectory} | fields


@pytest.fixture
def folder(tmp_path):
    with new_run(tmp_path / "run") as folder:
        (folder.path / "config.yaml").write_text("seed: 0\n")
        yield folder


def report_of(folder, steps):
    for step in steps:
        folder.log(step, {"train/loss": 1})
    write_run_report(folder.path)
    return folder.path / "report.html"


def shown(part, attribute):
    return part.locator("tbody tr").evaluate_all(f"rows => rows.map(row => row.dataset.{attribute})")


@needs_chromium
def test_sample_browser_filters_follows_a_prompt_and_compares_evaluations(folder):
    for step in range(1, 5):
        rows = [row(prompt, each, reward=each * step / 4) for prompt in range(10) for each in range(2)]
        odd = row(10, response=f"Needle {HOSTILE}", source=HOSTILE, reward=None, status="failed", prompt_id=HOSTILE)
        folder.write_samples(step, [*rows, odd])
    for step, rewards in HELD_OUT.items():
        rows = [row(20 + n, reward=reward, response=f"at {step}", set="test") for n, reward in enumerate(rewards)]
        folder.write_samples(step, [*rows, row(20, reward=-step, set=HOSTILE)], EVALUATIONS)

    with opened(report_of(folder, range(5)), scripts=1) as page:
        samples, changes = page.locator("#samples"), page.locator("#changes")
        assert len(shown(samples, "step")) == 50
        samples.get_by_text("Show more").click()
        assert len(shown(samples, "step")) == 99
        for choices, steps in [
            ({"text": "needle"}, "4321"),
            ({"source": HOSTILE, "step": "2"}, "2"),
            ({"status": "failed"}, "4321"),
            ({"set": "training", "least": "0.5", "most": "0.75", "text": "question 3"}, "32"),
            ({"set": "test", "most": "0"}, "4200"),
            ({"text": "absent"}, ""),
        ]:
            samples.get_by_text("Clear").click()
            for name, value in choices.items():
                field = samples.locator(f"[name={name}]")
                field.fill(value) if name in ("text", "least", "most") else field.select_option(label=value)
            assert shown(samples, "step") == list(steps), choices

        samples.get_by_text("Clear").click()
        samples.get_by_role("button", name="id3").first.click()
        assert (shown(samples, "step"), set(shown(samples, "prompt"))) == (list("11223344"), {"id3"})
        assert samples.locator(".timeline b").all_inner_texts() == ["0.125", "0.25", "0.375", "0.5"]

        assert changes.get_by_role("status").inner_text().startswith("2 won, 1 lost and 1 the same")
        assert changes.locator("tr.lost td").all_inner_texts()[:4] == [
            *("lost\n1 → 0", "id22\nquestion 22", "at 0", "at 4")
        ]
        changes.locator("[name=before]").select_option("2")
        assert shown(changes, "prompt") == ["id21", "id22"]
        changes.locator("[name=outcome]").select_option("lost")
        changes.get_by_role("button").click()
        assert samples.locator(".timeline b").all_inner_texts() == ["1", "1", "0"]
        changes.locator("[name=set]").select_option(HOSTILE)
        assert changes.get_by_role("status").inner_text().startswith("0 won, 1 lost")
        assert (page.title(), page.locator("img").count()) == ("run", 0)


def test_sample_browser_keeps_whole_prompts_within_its_size_and_says_what_it_left_out(folder, monkeypatch):
    monkeypatch.setattr(sample_browser, "_MOST_BYTES", 200_000)
    monkeypatch.setattr(sample_browser, "_MOST_STEPS", 5)
    for step in range(1, 10):
        folder.write_samples(step, [row(prompt, response="<" * 50_000) for prompt in range(30)])
    for step in (0, 9):
        rows = [row(100 + n, reward=int(step and n < 3), response="x" * 5000, set="test") for n in range(200)]
        folder.write_samples(step, rows, EVALUATIONS)
    (folder.path / "samples/5.jsonl").write_text("damaged\n")
    page = report_of(folder, range(10)).read_text()
    assert len(page) < 430_000
    visits = Counter(re.findall(r'data-prompt="id(\d+)"', page))
    assert {count for prompt, count in visits.items() if int(prompt) < 100} == {4}
    assert [visits[prompt] for prompt in ("100", "101", "102")] == [2, 2, 2]
    for note in ("of the 120 samples of 5 evenly spread steps, out of 9", "such as step 5", "47,600 characters left"):
        assert note in page
    assert "[[0, 9, 3, 0, 197]]" in page


def test_sample_browser_is_bounded_by_one_prompt_too_and_needs_no_reward(folder, monkeypatch):
    monkeypatch.setattr(sample_browser, "_MOST_ROWS", 2)
    for step in range(1, 6):
        folder.write_samples(step, [row(0, reward=None)])
        folder.write_samples(step, [row(1, reward=None, set="test")], EVALUATIONS)
    page = report_of(folder, range(1, 6)).read_text()
    assert re.findall(r'data-step="(\d+)" data-set=""', page) == ["5", "1"]
    assert 'id="changes"' not in page


def test_sample_browser_tells_prompts_apart_in_a_folder_without_ids(tmp_path):
    run = shutil.copytree(Path(__file__).parents[1] / "released/formats/1/llm-ppo", tmp_path / "old")
    write_run_report(run)
    assert len(set(re.findall(r'data-prompt="(\w+)"', (run / "report.html").read_text()))) == 2


def test_sample_browser_shows_a_fault_and_offers_it_as_a_status(folder):
    folder.write_samples(1, [row(0, fault="a <slow> query"), row(1)])
    page = report_of(folder, [1]).read_text()
    assert sorted(re.findall(r'data-status="(.*?)"', page)) == ["at fault", "completed"]
    assert "completed\nat fault: a &lt;slow&gt; query" in page
