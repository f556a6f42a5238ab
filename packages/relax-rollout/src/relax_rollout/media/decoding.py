"""From a file's bytes to pixels or samples. A file that cannot be used raises its library's error, or `ValueError`."""

import io
import wave
from collections.abc import Callable, Iterable
from itertools import chain, islice
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from relax_core import MediaKind
from relax_rollout import limits

# Some of Pillow's other formats start outside programs.
_IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM")
_PREVIEW_EDGE, _PREVIEW_RATE, _PREVIEW_SECONDS = 256, 8000, 10


def decode_image(file: bytes) -> Image.Image:
    """RGB as a viewer shows it: rotated by its EXIF tag, and on white where transparent. Only the first frame."""
    try:
        image: Image.Image = Image.open(io.BytesIO(file), formats=_IMAGE_FORMATS)
    except UnidentifiedImageError:
        raise ValueError(f"it is none of {', '.join(_IMAGE_FORMATS)}") from None
    except Image.DecompressionBombError:  # Its message names Pillow's own, higher limit.
        raise ValueError(f"it has more than the limit of {limits.MAX_IMAGE_PIXELS:,} pixels") from None
    _check_pixels(image.width, image.height)
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # Pillow's own conversion clips 16-bit greys to white.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def decode_video(
    file: bytes, choose: Callable[[dict[str, Any]], Iterable[Any]]
) -> tuple[NDArray[np.uint8], dict[str, Any]]:
    """The frames that `choose` picks given the metadata, as [frames, height, width, 3], and that metadata.

    The metadata has the fields of transformers' `VideoMetadata`.
    """
    with _open(file) as container:
        if not container.streams.video:
            raise ValueError("it has no video stream")
        stream = container.streams.video[0]
        fps, width, height = float(stream.average_rate or stream.guessed_rate or 0), stream.width, stream.height
        _check_pixels(width, height)
        # WebM headers give no count, and an MP4 that was cut without encoding again counts frames that it hides.
        shown = (1 for packet in container.demux(stream) if packet.size > 0 and not packet.is_discard)
        count = sum(islice(shown, limits.MAX_VIDEO_FRAMES + 1))
    if count > limits.MAX_VIDEO_FRAMES:
        raise ValueError(f"it has more than the limit of {limits.MAX_VIDEO_FRAMES:,} frames")
    if not count or not fps:
        raise ValueError("it has no frames, or no frame rate")
    _check_duration(count / fps)
    metadata = {"total_num_frames": count, "fps": fps, "duration": count / fps, "width": width, "height": height}
    indices = [int(index) for index in choose(metadata)]
    if not indices:
        raise ValueError(f"it is too short, with {count} frame(s)")
    if len(indices) * width * height > limits.MAX_VIDEO_PIXELS:
        raise ValueError(
            f"{len(indices)} frames of {width} x {height} are more than the limit of {limits.MAX_VIDEO_PIXELS:,} "
            "pixels. Lower fps in processor_kwargs, or scale the video down"
        )
    wanted, frames = set(indices), {}
    with _open(file) as container:
        for index, frame in enumerate(container.decode(video=0)):
            if index in wanted:
                pixels = frame.to_ndarray(format="rgb24", width=width, height=height)
                frames[index] = np.rot90(pixels, round(frame.rotation / 90))
            if len(frames) == len(wanted):
                return np.stack([frames[index] for index in indices]), metadata | {"frames_indices": indices}
    raise ValueError(f"some of its {count} frames are damaged")


def decode_audio(file: bytes, rate: int) -> NDArray[np.float32]:
    """Mono audio, as the mean of the channels, at `rate` samples a second."""
    pieces: list[NDArray[Any]] = []
    seconds = 0.0
    with _open(file) as container:
        if not container.streams.audio:
            raise ValueError("it has no audio stream")
        # FFmpeg's own mix to one channel is louder than the mean.
        resampler = av.AudioResampler(format="fltp", rate=rate)
        for frame in chain(container.decode(audio=0), [None]):
            if frame is not None:  # Check before resampling, which can multiply the size of a low-rate file.
                _check_duration(seconds := seconds + frame.samples / frame.sample_rate)
            pieces += (resampled.to_ndarray().mean(0) for resampled in resampler.resample(frame))
    if not pieces:
        raise ValueError("it has no audio samples")
    audio: NDArray[np.float32] = np.concatenate(pieces)
    if not np.isfinite(audio).all():
        raise ValueError("some of its samples are not finite")
    return audio


def preview(kind: MediaKind, file: bytes) -> bytes:
    """A JPEG thumbnail of an image, a JPEG grid of four frames of a video, or a WAV of the start of an audio clip."""
    buffer = io.BytesIO()
    if kind == "audio":
        audio = decode_audio(file, _PREVIEW_RATE)[: _PREVIEW_RATE * _PREVIEW_SECONDS]
        with wave.open(buffer, "wb") as clip:
            clip.setparams((1, 2, _PREVIEW_RATE, 0, "NONE", ""))
            clip.writeframes((audio.clip(-1, 1) * 32767).astype("<i2").tobytes())
    else:
        image = decode_image(file) if kind == "image" else _contact_sheet(file)
        image.thumbnail((_PREVIEW_EDGE, _PREVIEW_EDGE))
        image.save(buffer, "JPEG", quality=85)
    return buffer.getvalue()


def _contact_sheet(file: bytes) -> Image.Image:
    frames, _ = decode_video(file, lambda known: np.linspace(0, known["total_num_frames"] - 1, 4))
    return Image.fromarray(np.vstack([np.hstack(list(frames[:2])), np.hstack(list(frames[2:]))]))


def _open(file: bytes) -> "av.container.InputContainer":
    # A playlist would have FFmpeg open the files and addresses that it names.
    return av.open(io.BytesIO(file), "r", options={"protocol_whitelist": "none"}, metadata_errors="ignore")


def _check_pixels(width: int, height: int) -> None:
    if width * height > limits.MAX_IMAGE_PIXELS:
        raise ValueError(f"{width} x {height} is more than the limit of {limits.MAX_IMAGE_PIXELS:,} pixels")


def _check_duration(seconds: float) -> None:
    if seconds > limits.MAX_MEDIA_SECONDS:
        raise ValueError(f"it is longer than the limit of {limits.MAX_MEDIA_SECONDS // 60} minutes")
