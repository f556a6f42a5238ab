"""Items processed one at a time must give what one call of the model's processor gives for the whole prompt."""

from functools import cache

import numpy as np
import pytest
from PIL import Image

from relax_core import InputError
from relax_rollout import DataConfig
from relax_rollout.agents.content import as_content, files_of
from relax_rollout.data.content_parts import as_parts
from relax_rollout.media import MediaEncoder, encoder
from tiny_multimodal import (
    FAMILIES,
    KINDS,
    PLACEHOLDERS,
    feature_token_id,
    load_processor,
    reference_inputs,
    tiny_multimodal,
    write_image,
    write_media,
    write_video,
)

processor_of = cache(lambda family: load_processor(tiny_multimodal(family)))


def encoder_of(family, **processor_kwargs):
    return MediaEncoder(processor_of(family), DataConfig(processor_kwargs=processor_kwargs))


def only(family, kind, file, **processor_kwargs):
    return encoder_of(family, **processor_kwargs).encode(PLACEHOLDERS[family][kind], [(kind, file)])[1][0]


@pytest.mark.parametrize("family", FAMILIES)
def test_encoder_matches_the_processor(family, tmp_path):
    items = [(kind, write_media(tmp_path, kind, seed=seed)) for seed in (0, 1) for kind in KINDS[family][::-1]]
    text = "".join(f"{number}: {PLACEHOLDERS[family][kind]}" for number, (kind, _) in enumerate(items))
    tokens, media = encoder_of(family).encode(text, items)
    expected = reference_inputs(tiny_multimodal(family), text, items)
    assert tokens == expected["input_ids"][0].tolist()
    for name in expected.keys() - {"input_ids", "attention_mask", "mm_token_type_ids", "token_type_ids"}:
        ours = np.concatenate([item.inputs[name] for item in media if name in item.inputs])
        assert np.array_equal(ours.ravel(), expected[name].numpy().ravel()), name

    assert [(item.kind, item.file) for item in media] == [(kind, path.read_bytes()) for kind, path in items]
    for kind in KINDS[family]:
        places = np.flatnonzero(np.array(tokens) == feature_token_id(family, kind))
        assert [item.positions.tolist() for item in media if item.kind == kind] == places.reshape(2, -1).tolist()


def test_encoder_gives_adjacent_images_of_two_sizes_their_own_tokens(tmp_path):
    files = [write_image(tmp_path / f"{width}.png", size=(width, 64)) for width in (32, 128)]
    _, media = encoder_of("qwen3_vl").encode("<|image_pad|>" * 2, [("image", file) for file in files])
    assert [item.positions.tolist() for item in media] == [[0, 1], list(range(2, 10))]


def test_encoder_writes_the_times_of_the_frames_it_took(tmp_path):
    clip = write_video(tmp_path / "clip.mp4", frames=31, fps=5)
    tokens, _ = encoder_of("qwen3_vl", num_frames=4).encode("<|video_pad|>", [("video", clip)])
    # Frames at 0, 2, 4 and 6 seconds, in pairs.
    assert processor_of("qwen3_vl").decode(tokens, skip_special_tokens=True) == "<1.0 seconds><5.0 seconds>"
    for settings, pairs, seconds in [({}, 3, 2), ({"fps": 2}, 6, 1), ({"num_frames": 4}, 2, 3.1)]:
        inputs = only("qwen3_omni_moe", "video", clip, **settings).inputs
        assert (inputs["video_grid_thw"][0, 0], *inputs["video_second_per_grid"]) == pytest.approx((pairs, seconds))


def test_encoder_digest_follows_content_and_settings_alone(tmp_path):
    path = write_image(tmp_path / "a.png")
    plain = only("smolvlm", "image", path)
    assert only("smolvlm", "image", path.read_bytes()).digest == plain.digest
    assert only("smolvlm", "image", write_image(tmp_path / "b.png", seed=1)).digest != plain.digest
    assert only("qwen3_vl", "image", path).digest != plain.digest
    for settings in ({"do_image_splitting": False}, {"images_kwargs": {"do_image_splitting": False}}):
        whole = only("smolvlm", "image", path, **settings)
        assert whole.digest != plain.digest
        assert (len(whole.positions), len(plain.positions)) == (4, 20)
    with Image.open(path) as image:
        [(_, file)] = files_of([{"content": as_content(image)}])  # As a tool or an environment returns it.
    assert np.array_equal(only("smolvlm", "image", file).inputs["pixel_values"], plain.inputs["pixel_values"])


def test_encoder_shares_recent_arrays_within_a_budget(tmp_path, monkeypatch):
    media = encoder_of("smolvlm")

    def inputs(seed):
        return media.encode("<image>", [("image", write_media(tmp_path, "image", seed=seed))])[1][0].inputs

    first = inputs(0)
    monkeypatch.setattr(encoder, "_CACHE_BYTES", 2 * sum(array.nbytes for array in first.values()))
    second = inputs(1)
    assert inputs(0) is first
    inputs(2)
    assert inputs(0) is first
    assert inputs(1) is not second


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"do_image_spliting": False}, "Did you mean 'do_image_splitting'"),
        ({"fps": 1}, "'fps' cannot be set"),
        ({"images_kwargs": {"return_tensors": "np"}}, "images_kwargs: 'return_tensors' cannot be set"),
        ({"size": "big"}, "check processor_kwargs"),
    ],
)
def test_encoder_refuses_settings_that_would_do_nothing(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        only("smolvlm", "image", write_media(tmp_path, "image"), **settings)


def test_encoder_refuses_items_that_the_text_has_no_place_for(tmp_path):
    image, video = (("image", write_media(tmp_path, "image")), ("video", write_media(tmp_path, "video")))
    for text, items in [("<|image_pad|>", []), ("none", [image]), ("<|image_pad|><|video_pad|>", [video, image])]:
        with pytest.raises(InputError, match="placeholders"):
            encoder_of("qwen3_vl").encode(text, items)
    with pytest.raises(InputError, match="takes no video"):
        encoder_of("smolvlm").encode("<video>", [video])
    assert encoder_of("qwen3_vl").encode("01", []) == ([2, 3], ())


def test_markers_become_parts():
    assert as_parts("<image><audio>a <video>", ("image", "audio")) == [
        {"type": "image"},
        {"type": "audio"},
        {"type": "text", "text": "a <video>"},
    ]
