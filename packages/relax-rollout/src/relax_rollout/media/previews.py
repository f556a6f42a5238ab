"""Small previews of media files, in formats that any browser can show."""

import io
import wave

import numpy as np
from PIL import Image

from relax_core import MediaKind
from relax_rollout.media.decoding import decode_audio, decode_image, decode_video

_EDGE = 256
_VIDEO_FRAMES = 4
_AUDIO_RATE, _AUDIO_SECONDS = 8000, 10


def preview(kind: MediaKind, file: bytes) -> bytes:
    """A JPEG thumbnail of an image, a JPEG grid of four frames of a video, or a WAV of the start of an audio clip."""
    buffer = io.BytesIO()
    if kind == "audio":
        audio = decode_audio(file, _AUDIO_RATE)[: _AUDIO_RATE * _AUDIO_SECONDS]
        with wave.open(buffer, "wb") as clip:
            clip.setparams((1, 2, _AUDIO_RATE, 0, "NONE", ""))
            clip.writeframes((audio.clip(-1, 1) * 32767).astype("<i2").tobytes())
    else:
        image = decode_image(file) if kind == "image" else _contact_sheet(file)
        image.thumbnail((_EDGE, _EDGE))
        image.save(buffer, "JPEG", quality=85)
    return buffer.getvalue()


def _contact_sheet(file: bytes) -> Image.Image:
    frames, _ = decode_video(file, lambda known: np.linspace(0, known["total_num_frames"] - 1, _VIDEO_FRAMES))
    return Image.fromarray(np.vstack([np.hstack(list(frames[:2])), np.hstack(list(frames[2:]))]))
