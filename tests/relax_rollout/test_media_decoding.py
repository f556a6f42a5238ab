"""Files as cameras, editors and recorders save them."""

import io
import wave

import av
import numpy as np
import pytest
from PIL import Image

from relax_rollout import limits
from relax_rollout.media.decoding import decode_audio, decode_image, decode_video
from tiny_multimodal import write_audio, write_video


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def every_frame(metadata):
    return range(metadata["total_num_frames"])


def test_decoding_turns_a_photo_upright():
    image = Image.new("RGB", (64, 32), "blue")
    image.paste("red", (0, 0, 32, 32))
    exif = Image.Exif()
    exif[0x0112] = 6  # The stored left edge is the top.
    upright = decode_image(saved(image, "JPEG", exif=exif))
    assert upright.size == (32, 64)
    assert upright.getpixel((16, 8)) == pytest.approx((255, 0, 0), abs=5)


@pytest.mark.parametrize(
    ("mode", "value", "options", "shown"),
    [
        ("RGBA", (0, 0, 0, 0), {}, (255, 255, 255)),
        ("RGBA", (255, 0, 0, 128), {}, (255, 127, 127)),
        ("LA", (0, 0), {}, (255, 255, 255)),
        ("P", (10, 20, 30), {}, (10, 20, 30)),
        ("P", (10, 20, 30), {"transparency": 0}, (255, 255, 255)),
        ("I;16", 0x4000, {}, (64, 64, 64)),
        ("I;16B", 0x4040, {"format": "TIFF"}, (64, 64, 64)),
        ("1", 1, {}, (255, 255, 255)),
        ("CMYK", (255, 0, 0, 0), {"format": "TIFF"}, (0, 255, 255)),
    ],
)
def test_decoding_gives_the_colour_that_a_viewer_shows(mode, value, options, shown):
    assert decode_image(saved(Image.new(mode, (4, 4), value), **options)).getpixel((1, 1)) == shown


@pytest.mark.parametrize(("rate", "channels"), [(16_000, 2), (44_100, 1), (48_000, 2), (8000, 1)])
def test_decoding_gives_the_same_audio_at_any_rate_and_channel_count(tmp_path, rate, channels):
    with wave.open(str(write_audio(tmp_path / "plain.wav"))) as plain:
        expected = np.frombuffer(plain.readframes(plain.getnframes()), "<i2") / 32768
    sound = decode_audio(write_audio(tmp_path / "other.wav", rate=rate, channels=channels).read_bytes(), 16_000)
    assert sound.shape == expected.shape
    assert np.abs(sound - expected)[100:-100].max() < 0.01


@pytest.mark.parametrize("suffix", ["mp4", "webm", "mkv", "avi"])
def test_decoding_counts_and_picks_frames_in_any_container(tmp_path, suffix):
    path = write_video(tmp_path / f"clip.{suffix}", frames=10, fps=5)
    frames, metadata = decode_video(path.read_bytes(), lambda _: [0, 3, 3, 9])
    assert (metadata["total_num_frames"], metadata["fps"], metadata["duration"]) == (10, 5, 2)
    with av.open(path) as container:
        whole = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    assert np.array_equal(frames, whole[[0, 3, 3, 9]])


def test_decoding_turns_a_phone_video_upright(tmp_path):
    path = write_video(tmp_path / "clip.mp4")
    stored, _ = decode_video(file := path.read_bytes(), every_frame)
    # The track header's matrix, as a phone held upright writes it: show this turned clockwise.
    matrix = file.index(b"tkhd") + 44
    quarter_turn = np.array([0, 1 << 16, 0, -1 << 16, 0, 0, 0, 0, 1 << 30], ">i4").tobytes()
    shown, _ = decode_video(file[:matrix] + quarter_turn + file[matrix + 36 :], every_frame)
    assert np.array_equal(shown, np.rot90(stored, -1, axes=(1, 2)))


def test_decoding_does_not_open_the_files_that_a_playlist_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "clip.mp4")
    playlist = b"ffconcat version 1.0\nfile clip.mp4\n"
    with av.open(io.BytesIO(playlist)) as unguarded:
        assert next(unguarded.decode(video=0))
    with pytest.raises(av.FFmpegError):
        decode_video(playlist, every_frame)


def test_decoding_refuses_what_is_past_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_VIDEO_PIXELS", 96 * 64 * 2)
    video = write_video(tmp_path / "a.mp4").read_bytes()
    assert len(decode_video(video, lambda _: [0, 7])[0]) == 2
    with pytest.raises(ValueError, match="8 frames of 96 x 64"):
        decode_video(video, every_frame)
    monkeypatch.setattr(limits, "MAX_MEDIA_SECONDS", 1)
    with pytest.raises(ValueError, match="longer than the limit"):
        decode_audio(write_audio(tmp_path / "a.wav").read_bytes(), 16_000)
    with pytest.raises(ValueError, match="longer than the limit"):
        decode_video(video, every_frame)
    monkeypatch.setattr(limits, "MAX_VIDEO_FRAMES", 7)
    with pytest.raises(ValueError, match="limit of 7 frames"):
        decode_video(video, every_frame)
    monkeypatch.setattr(limits, "MAX_IMAGE_PIXELS", 1000)
    with pytest.raises(ValueError, match="96 x 64 is more than the limit"):
        decode_video(video, every_frame)


@pytest.mark.parametrize("edge", [8001, 50_000])
def test_decoding_refuses_an_image_by_its_header(edge):
    with pytest.raises(ValueError, match="limit of 64,000,000 pixels"):
        decode_image(b"P6 %d %d 255\n" % (edge, edge))


def test_decoding_refuses_long_low_rate_audio_before_resampling_it():
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 1, 0, "NONE", ""))
        sound.writeframes(bytes(4000))
    with pytest.raises(ValueError, match="limit of 30 minutes"):
        decode_audio(file.getvalue(), 100)
