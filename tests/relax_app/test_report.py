"""From samples to the run folder's rows, and from those to `report.html`."""

import base64
import io
import wave
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

from relax_app.report import write_run_report
from relax_app.sample_rows import write_samples
from relax_core.sample import Media, Prompt, Sample
from run_folders import new_run
from runkit import read_samples
from tiny_multimodal import write_media

HOSTILE = '"><script>go()</script><img src=x onerror=go()>'


class Page(HTMLParser):
    def __init__(self, run):
        super().__init__()
        self.tags, self.files, self.text = [], [], []
        write_run_report(run)
        self.feed((run / "report.html").read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        if source := dict(attributes).get("src"):
            assert source.startswith("data:")
            self.files.append(io.BytesIO(base64.b64decode(source.partition(",")[2])))

    def handle_data(self, data):
        self.text.append(data)


@pytest.fixture
def folder(tmp_path):
    with new_run(tmp_path / "run") as folder:
        (folder.path / "config.yaml").write_text("seed: 0\n")
        folder.log(1, {"rollout/reward": 1})
        yield folder


def sample(**fields):
    made = Sample.from_prompt(Prompt(tokens=[1], text="question"))
    made.append_sampled([2], [0.0], [0])
    vars(made).update({"reward": 1.0, "advantages": np.zeros(2, np.float32)} | fields)
    return made


def media(kind, file):
    return Media(kind=kind, digest=str(len(file)), positions=np.array([0]), inputs={}, file=file)


def test_report_shows_pictures_videos_and_sounds(folder, tmp_path):
    paths = {kind: write_media(tmp_path, kind) for kind in ("image", "video", "audio")}
    items = [*(media(kind, path.read_bytes()) for kind, path in paths.items()), media("image", b"not a picture")]
    write_samples(folder, 1, [sample(media=items, trajectory_id=number) for number in range(2)])
    assert len(list((folder.path / "previews").iterdir())) == 3
    page = Page(folder.path)
    picture, sheet, sound = page.files[:3]
    shown, given = (np.asarray(Image.open(file).convert("L"), float) for file in (picture, paths["image"]))
    assert np.abs(shown - given).mean() < 5
    assert Image.open(sheet).size == (192, 128)
    with wave.open(sound) as clip:
        assert clip.getnframes() / clip.getframerate() == pytest.approx(1.3)
    assert (len(page.files), page.text.count("(image)")) == (6, 2)

    folder.close()
    new_run(folder.path, overwrite=True).close()
    assert not (folder.path / "previews").exists()


def test_report_has_a_preview_for_each_row_shown_and_no_more_are_stored(folder, tmp_path):
    files = [write_media(tmp_path, "image", seed=seed).read_bytes() for seed in range(50)]
    write_samples(folder, 1, [sample(media=[media("image", file)], group_id=n) for n, file in enumerate(files)])
    assert all(row["media"] for row in read_samples(folder.path, 1))
    assert len(Page(folder.path).files) == len(list((folder.path / "previews").iterdir())) == 16


def test_report_shows_turns_branches_and_reward_parts_as_text(folder):
    turns = [
        {"role": "assistant", "content": HOSTILE},
        {"role": "tool", "content": "42"},
        {"role": HOSTILE, "content": "last"},
    ]
    branches = [sample(turns=turns, rewards={HOSTILE: 0.5}), sample(response=HOSTILE, error=HOSTILE)]
    write_samples(folder, 1, [*branches, sample(trajectory_id=1)])
    assert read_samples(folder.path, 1)[0]["turns"] == turns
    page = Page(folder.path)
    assert (page.tags.count("script"), page.tags.count("img"), "go()" in page.text) == (1, 0, False)
    shown = ["tool", "42", "last", f"{HOSTILE}=0.5", f"completed\n{HOSTILE}", "1 of 2", "2 of 2"]
    assert set(shown) <= set(page.text)
    assert page.text.count(HOSTILE) == 3
