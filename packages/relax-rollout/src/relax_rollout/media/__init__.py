"""Images, video and audio, from files to the tokens and arrays that a model takes."""

from relax_rollout.media.encoder import MediaEncoder

__all__ = ["MediaEncoder"]
