"""The doctor's settings, and what it reports."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from relax_core import Settings


class DoctorConfig(Settings):
    """Doctor"""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    """auto takes a GPU if there is one."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """auto is bfloat16 on GPUs that have it."""
    kernels: Literal["auto", "reference"] = "auto"
    """The form of the kernels to check, learn and time with."""
    save: Path = Path()
    """Where runs will be saved. Its disk is checked, and nothing is written to it."""
    megatron_python: str | None = None
    """Also check this interpreter's Megatron and TransformerEngine."""
    sglang_python: str | None = None
    """Also check this interpreter's SGLang, and the compilers that it needs."""


@dataclass(frozen=True)
class Finding:
    """A `note` limits what the machine can do, or how fast. A `fault` would stop a run or spoil it."""

    verdict: Literal["ok", "note", "fault"]
    subject: str
    detail: str
