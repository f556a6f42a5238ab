from pathlib import Path

from relax_app.settings_page import REWRITE_COMMAND, settings_page


def test_settings_page_is_current():
    page = Path(__file__).parents[2] / "docs/llm/reference/settings.md"
    is_current = page.read_text(encoding="utf-8") == settings_page()
    assert is_current, f"docs/llm/reference/settings.md is stale. Run: {REWRITE_COMMAND}"
