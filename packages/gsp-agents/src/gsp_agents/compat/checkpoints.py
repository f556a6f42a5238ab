"""GSP-RL's checkpoints: one torch state dict a file.

What we add to a file goes in the state dict's metadata, which `load_state_dict` passes over, so GSP-RL reads it too.
"""

import io
import logging
import pickle
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, ValidationError
from torch import Tensor

from gsp_agents.networks import require_finite
from gsp_buffers import write_atomically

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_NOTES = "gsp_agents"
_ZIP_START = b"PK\x03\x04"


class Progress(BaseModel):
    """What an actor knows beside its weights."""

    model_config = ConfigDict(allow_inf_nan=False)

    epsilon: float = Field(ge=0)
    time_step: NonNegativeInt
    updates: NonNegativeInt
    predictor_updates: NonNegativeInt


class _Notes(BaseModel):
    model_config = ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False)

    format_version: int = FORMAT_VERSION
    owner: str | None = None
    progress: Progress | None = None
    bound: PositiveFloat | None = None
    moments: dict[int, dict[str, Tensor]] = {}


class Part(NamedTuple):
    file: Path
    module: Any
    optimizer: torch.optim.Optimizer | None = None
    shared_name: bool = False
    """Whether the file's name lacks the actor's id."""
    implied_bound: float | None = None
    """If set, the module's `min_max_action` comes from the file, and is this where the file states none."""


def save(parts: Iterable[Part], owner: str | None = None, progress: Progress | None = None) -> None:
    """A file that two parts name gets the first one's weights. No old file is replaced until all are written."""
    contents: dict[Path, bytes] = {}
    for part in parts:
        require_finite(part.module)
        weights = part.module.state_dict()
        moments = part.optimizer.state_dict()["state"] if type(part.optimizer) is torch.optim.Adam else {}
        bound = part.module.min_max_action if part.implied_bound else None
        weights._metadata[_NOTES] = _Notes(owner=owner, progress=progress, bound=bound, moments=moments).model_dump()
        torch.save(weights, stream := io.BytesIO())  # Into a file, it would report a full disk as a RuntimeError.
        contents.setdefault(_file_to_write(part, owner), stream.getvalue())
    write_atomically(contents)
    for file in contents:
        logger.info("Saved %s", file)


def load(parts: Sequence[Part], owner: str | None = None) -> Progress | None:
    """Every file is checked before anything changes. GSP-RL's own files hold no progress."""
    files = [_own_file(part, owner) or part.file for part in parts]
    contents = {file: _read(file) for file in dict.fromkeys(files)}
    for part, file in zip(parts, files, strict=True):
        weights, notes = contents[file]
        _check_weights(file, weights, part.module.state_dict())
        if part.optimizer is not None:
            _check_moments(file, notes.moments, part.optimizer)
    for part, file in zip(parts, files, strict=True):
        weights, notes = contents[file]
        part.module.load_state_dict(weights)
        if part.implied_bound:
            part.module.min_max_action = notes.bound or part.implied_bound
        if type(part.optimizer) is torch.optim.Adam:
            part.optimizer.load_state_dict(part.optimizer.state_dict() | {"state": notes.moments})
    return contents[files[-1]][1].progress if files else None


def _beside(file: Path, owner: str | None) -> Path:
    return file.with_name(f"{file.name}_{owner}")


def _own_file(part: Part, owner: str | None) -> Path | None:
    file = _beside(part.file, owner)
    return file if part.shared_name and owner is not None and file.exists() else None


def _file_to_write(part: Part, owner: str | None) -> Path:
    """Actors that save to one path keep out of each other's files."""
    if own := _own_file(part, owner):
        return own
    if not part.shared_name or owner is None:
        return part.file
    try:
        taken = _read(part.file)[1].owner not in (None, owner)
    except (FileNotFoundError, ValueError):
        taken = False
    return _beside(part.file, owner) if taken else part.file


def _read(file: Path) -> tuple[dict[str, Tensor], _Notes]:
    if not file.exists():
        raise FileNotFoundError(f"{file} is missing. A file's name is the path, the network's name and often the id.")
    with file.open("rb") as stream:
        try:
            _check_crcs(stream)
            weights = torch.load(stream, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            # torch's own message advises loading the file unsafely.
            raise ValueError(f"{file} is refused: it is not plain weights, and loading it could run code.") from None
        except Exception as error:  # Damage shows as a dozen kinds of error, from the archive and from the pickle.
            raise ValueError(f"{file} is cut short, damaged, or not a torch file.") from error
    if not isinstance(weights, dict) or not all(map(_is_plain, weights.values())):
        raise ValueError(f"{file} is not a state dict of floating-point tensors.")
    metadata = getattr(weights, "_metadata", None)
    notes = metadata.get(_NOTES, {}) if isinstance(metadata, dict) else {}
    version = notes.get("format_version") if isinstance(notes, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ValueError(f"{file} has format {version}, newer than this release's {FORMAT_VERSION}; upgrade.")
    try:
        return dict(weights), _Notes.model_validate(notes)
    except ValidationError as error:
        raise ValueError(f"{file} has a damaged training state.") from error


def _check_crcs(stream: BinaryIO) -> None:
    """torch writes a CRC for each entry but never checks it, so a flipped bit would load as another weight."""
    if stream.read(len(_ZIP_START)) == _ZIP_START:  # The format from before torch 1.6 has no CRCs.
        with zipfile.ZipFile(stream) as archive:
            for entry in archive.infolist():
                if entry.CRC:  # 0 after torch.serialization.set_crc32_options(False).
                    archive.read(entry)
    stream.seek(0)


def _is_plain(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.is_cpu and value.layout == torch.strided


def _check_weights(file: Path, saved: Mapping[str, Tensor], ours: Mapping[str, Tensor]) -> None:
    if extra := sorted({str(name).rpartition(".")[0] or str(name) for name in saved if name not in ours}):
        raise ValueError(
            f"{file} has layers that this network lacks: {', '.join(extra)}. It is of another network or size, or "
            "has the LayerNorm or dueling layers that came after GSP-RL 1.2.0, which are not supported."
        )
    for name, tensor in ours.items():
        there = tuple(saved[name].shape) if name in saved else "absent"
        if there != tuple(tensor.shape):
            raise ValueError(f"{file} does not fit: {name} is {there} in it, and {tuple(tensor.shape)} here.")
        if not saved[name].to(tensor.dtype).isfinite().all():
            raise ValueError(f"{file} has NaN or infinite values in {name}: its training had diverged.")


def _check_moments(file: Path, moments: Mapping[int, Mapping[str, Tensor]], optimizer: torch.optim.Optimizer) -> None:
    shapes = dict(enumerate(weight.shape for group in optimizer.param_groups for weight in group["params"]))
    for index, state in moments.items():
        wanted = {"step": torch.Size(), "exp_avg": shapes.get(index), "exp_avg_sq": shapes.get(index)}
        if not all(_is_plain(state.get(name)) and state[name].shape == shape for name, shape in wanted.items()):
            raise ValueError(f"{file} holds the state of an optimizer that does not fit this network's.")
