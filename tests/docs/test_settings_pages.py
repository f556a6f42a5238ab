import runpy
from pathlib import Path


def test_settings_pages_are_current():
    pages = runpy.run_path(str(Path(__file__).parents[2] / "scripts/settings_pages.py"))["pages"]()
    stale = [page for page, text in pages.items() if page.read_text(encoding="utf-8") != text]
    assert not stale, "Run: uv run scripts/settings_pages.py"
