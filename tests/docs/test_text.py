"""What the pages point to is there."""

import re
import runpy

import pytest

from docs.pages import PAGES, ROOT, blocks, name_of, prose
from relax_app import TrainConfig
from runkit import read_config
from swarm_app import SwarmConfig


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_text_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
        file = page.parent / target if target else page
        assert file.exists(), target
        assert not anchor or anchor in anchors(file), f"{target}#{anchor}"
    for path in re.findall(r"\b(?:recipes|examples|benchmarks|tests|scripts)/[\w/.-]+\.\w+", page.read_text()):
        assert (ROOT / path).exists(), path


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_text_gives_only_settings_that_exist(page, tmp_path):
    for language, text in blocks(page):
        if language == "yaml" and not text.startswith("apiVersion"):
            (tmp_path / "block.yaml").write_text(text)
            keys = read_config(tmp_path / "block.yaml").values.keys()
            assert any(keys <= schema.model_fields.keys() for schema in (TrainConfig, SwarmConfig)), keys


def test_text_of_the_study_has_the_tables_of_its_records():
    script = runpy.run_path(str(ROOT / "scripts" / "study_tables.py"))
    is_current = script["current_page"]() == script["PAGE"].read_text(encoding="utf-8")
    assert is_current, "docs/swarm/gsp-study.md is stale. Run: uv run scripts/study_tables.py"


def test_text_of_the_start_pages_links_every_page():
    """A product's pages are linked from its own README, and all others from the repository's."""
    unlinked = []
    for page in ROOT.glob("docs/**/*.md"):
        readmes = (folder / "README.md" for folder in page.parents)
        start = next(each for each in readmes if each.exists() and each != page)
        if f"({page.relative_to(start.parent).as_posix()}" not in start.read_text():
            unlinked.append(name_of(page))
    assert unlinked == []
