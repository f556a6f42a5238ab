from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from end_to_end.jobs import assert_refused, column, weights, write_rows
from runkit import read_samples
from tiny_multimodal import FAMILIES, KINDS, load_processor, tiny_multimodal, write_image, write_media

ENCODERS = {"qwen3_vl": ["visual"], "qwen3_omni_moe": ["visual", "audio_tower"], "smolvlm": ["vision_model"]}
ENCODERS |= {"qwen3_5": ["visual"]} | {
    name: ["vision_tower", "multi_modal_projector"] for name in ("gemma3", "mistral3")
}


def media_job(family):
    """Flags for a file with a row of text, a row with every kind, and two rows that differ only in their picture."""
    kinds = KINDS[family]
    Path("files").mkdir()
    every_kind = {kind: [str(write_media(Path("files"), kind))] for kind in kinds}
    rows = [{"input": "none"}, {"input": " and ".join(f"<{kind}>" for kind in kinds), **every_kind}]
    rows += [{"input": "<image>?", "image": str(write_image(Path(f"files/{n}.jpg"), seed=n))} for n in (1, 2)]
    write_rows("media.jsonl", rows)
    keys = ",".join(f'"{kind}":"{kind}"' for kind in kinds)
    return (
        f"--hf-checkpoint {tiny_multimodal(family)} --prompt-data media.jsonl --multimodal-keys {{{keys}}} "
        "--no-rollout-shuffle --rollout-batch-size 4 --n-samples-per-prompt 3"
    )


def changed(family, export):
    """The names of the weights that training changed."""
    before, after = (load_file(Path(folder, "model.safetensors")) for folder in (tiny_multimodal(family), export))
    before, after = ({name.removeprefix("thinker."): w for name, w in side.items()} for side in (before, after))
    assert before.keys() == after.keys()
    return [name for name in before if not torch.equal(before[name], after[name])]


@pytest.mark.parametrize("family", FAMILIES)
def test_multimodal_run_trains_resumes_and_exports(job, family):
    flags = media_job(family) + " --eval-prompt-data heldout media.jsonl --weight-decay 0"
    job.run(f"{flags} --save unbroken --save-hf out")
    gaps = column("unbroken", "train/logprob_gap")
    assert len(gaps) == 2
    assert max(gaps.values()) < 1e-4
    assert 2 in column("unbroken", "eval/heldout")
    kinds = [[item["kind"] for item in row["media"]] for row in read_samples("unbroken", 2)[::3]]
    assert kinds == [[], list(KINDS[family]), ["image"], ["image"]]
    assert "data:image/jpeg" in Path("unbroken/report.html").read_text()

    job.run(f"{flags} --num-rollout 1 --save resumed")
    job.load("resumed --num-rollout 2")
    assert weights("resumed") == weights("unbroken")

    assert type(load_processor("out")) is type(load_processor(tiny_multimodal(family)))
    trained = changed(family, "out")
    head = "embed_tokens" if family in ("gemma3", "mistral3") else "lm_head"  # These two are tied.
    assert all(any(part in name for name in trained) for part in [*ENCODERS[family], head])


def test_multimodal_frozen_encoders_stay_and_other_pictures_refuse_a_resume(job):
    job.run(f"{media_job('qwen3_vl')} --freeze-encoders --save run --save-hf out")
    assert max(column("run", "train/logprob_gap").values()) < 1e-4
    trained = changed("qwen3_vl", "out")
    assert trained
    assert not any("visual" in name for name in trained)
    write_image(Path("files/1.jpg"), seed=9)
    assert_refused(job.command("--load run --num-rollout 3"), "other prompts")


def test_multimodal_dry_run_names_the_row_of_each_mistake(job):
    flags = media_job("qwen3_omni_moe") + " --dry-run"
    job.run(flags)
    Path("files/2.jpg").unlink()
    assert_refused(job.attempt(flags), "media.jsonl, line 4", "no file", "2.jpg")
    for name in ("audio-0.wav", "video-0.mp4", "image-0.png"):
        file = Path("files", name)
        file.write_bytes(file.read_bytes()[:30])
        assert_refused(job.attempt(flags), "media.jsonl, line 2", f"{name} cannot be read")
    write_rows("media.jsonl", [{"input": "none"}, {"input": "<image><image>", "image": "files/1.jpg"}])
    assert_refused(job.attempt(flags), "media.jsonl, line 2", "2 <image> marker(s)", "1 image file(s)")
