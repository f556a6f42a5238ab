import shutil
from pathlib import Path

from browser import HOSTILE, heights_of_curves, needs_chromium, opened
from end_to_end.jobs import assert_refused, contents, succeeded, write_rows


def test_reports_are_redrawn_as_the_run_drew_them(job):
    job.run("--save run --eval-prompt-data heldout heldout.jsonl")
    before = contents("run")
    Path("run/report.html").unlink()
    succeeded(job.command("report run"))
    assert contents("run") == before
    assert not Path("comparison.html").exists()


def test_reports_refuse_what_is_no_run_of_this_app(job):
    shutil.copytree(Path(__file__).parents[1] / "released/formats/1/swarm", "swarm")
    assert_refused(job.command("report"), "RUN")
    assert_refused(job.command("report nowhere"), "nowhere is not a run folder")
    assert_refused(job.command("report swarm"), "not a run of train-llm")
    assert_refused(job.command("report swarm --output train.jsonl"), ".html")


@needs_chromium
def test_reports_warn_and_compare_in_a_browser(job):
    Path("flat.py").write_text("async def zero(sample):\n    return 0\n")
    write_rows("train.jsonl", [{"input": f"{n}", "label": HOSTILE} for n in range(4)])
    assert "warning: Rewards are all equal" in job.run("--save a/run --custom-rm-path flat.py:zero").log
    assert "Rewards are all equal" not in job.run("--save b/run --lr 0.5").log
    with opened("a/run/report.html", scripts=1) as page:
        equal, truncated = page.get_by_role("alert").all_inner_texts()
        assert ("all equal in 100%" in equal, "mostly truncated" in truncated) == (True, True)
        assert page.get_by_text(HOSTILE).first.is_visible()

    succeeded(job.command("report a/run --output both.html b/run"))
    with opened("both.html") as page:
        assert page.get_by_role("alert").first.inner_text().startswith("a/run: Rewards are all equal")
        differences = page.locator("section", has_text="Settings that differ").locator("tbody tr").all_inner_texts()
        assert [row.split()[0] for row in differences] == ["lr", "custom_rm_path"]
        flat, moving = heights_of_curves(page)[:2]
        assert flat < 3 < moving
