import shutil
from pathlib import Path

import pytest

from browser import heights_of_curves, needs_chromium, opened
from runkit import SavedRun
from swarm_app.diagnosis import diagnose

SILENT = "def silent(observation):\n    return 0 * observation[:, 0]\n"


@pytest.mark.parametrize(
    ("step", "r2", "spread", "said"),
    [(9, 0.8, 0.15, None), (9, 0.01, 0.001, "is flat"), (9, -0.3, 0.15, "no better than a constant"), (0, 0, 0, None)],
)
def test_diagnosis_judges_the_trained_predictor(step, r2, spread, said):
    row = {"step": step, "gsp/r2": r2, "gsp/prediction_std": spread, "gsp/label_std": 0.2}
    assert [said in warning for warning in diagnose(SavedRun(Path(), {}, {}, [row]))] == [True] * bool(said)


def test_reports_are_redrawn_as_the_run_drew_them(cli, copy_of_run):
    copy_of_run("run")
    report = Path("run/report.html")
    before = report.read_text()
    report.unlink()
    assert cli("report", "run")[0] == 0
    assert report.read_text() == before

    shutil.rmtree("run/checkpoints")
    assert cli("report", "run")[0] == 0
    assert ("Trajectories" in before, "Trajectories" in report.read_text()) == (True, False)


@needs_chromium
def test_reports_warn_animate_and_compare_in_a_browser(cli, quick):
    Path("parts.py").write_text(SILENT)
    assert "warning: The predictor is flat" in cli(*quick, "--custom-message", "parts.py:silent", "--save", "mute")[2]
    cli(*quick, "--no-gsp", "--save", "plain")
    with opened("mute/report.html") as page:
        assert page.get_by_role("alert").inner_text().startswith("The predictor is flat")
        drawing = page.locator("section", has_text="A held-out episode").locator("svg")
        frames = set()
        for seconds in (0, 0.5):
            drawing.evaluate("(svg, time) => { svg.pauseAnimations(); svg.setCurrentTime(time) }", seconds)
            frames.add(drawing.screenshot())
        assert len(frames) == 2

    Path("parts.py").unlink()
    code, _, log = cli("report", "mute", "plain")
    assert (code, "mute: the report has no episodes" in log) == (0, True)
    with opened("comparison.html") as page:
        assert page.get_by_role("alert").inner_text().startswith("mute: The predictor is flat")
        assert max(heights_of_curves(page)) > 50


@needs_chromium
def test_sweep_report_shows_every_column_on_a_desk(cli):
    shutil.copytree(Path(__file__).parents[2] / "docs/results/gsp-variants", "sweep")
    assert cli("report", "sweep")[0] == 0
    with opened("sweep/report.html") as page:
        tables = page.locator("section", has_text="Test: gate").locator(".table")
        assert tables.evaluate_all("tables => tables.map(table => table.scrollWidth - table.clientWidth)") == [0, 0]
