"""Images, videos and sounds, from files to the tokens and arrays that a model takes."""

from relax_rollout.media.encoder import MediaEncoder
from relax_rollout.media.files import MediaFile, read_file, require_vision
from relax_rollout.media.markers import as_parts

__all__ = ["MediaEncoder", "MediaFile", "as_parts", "read_file", "require_vision"]
