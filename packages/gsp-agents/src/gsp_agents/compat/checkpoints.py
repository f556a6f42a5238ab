"""GSP-RL's checkpoints: one torch state dict per file.

Our additions go in the state dict's metadata. `load_state_dict` ignores that, so GSP-RL can still read our files.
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
_EXTRAS_KEY = "gsp_agents"
_ZIP_START = b"PK\x03\x04"


class Progress(BaseModel):
    """An actor's exploration rate and counters."""

    model_config = ConfigDict(allow_inf_nan=False)

    epsilon: float = Field(ge=0)
    time_step: NonNegativeInt
    updates: NonNegativeInt
    predictor_updates: NonNegativeInt


class _Extras(BaseModel):
    model_config = ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False)

    format_version: int = FORMAT_VERSION
    owner: str | None = None
    progress: Progress | None = None
    bound: PositiveFloat | None = None
    moments: dict[int, dict[str, Tensor]] = {}  # Adam's state. The field names are stored in files.


class Checkpoint(NamedTuple):
    path: Path
    module: Any
    optimizer: torch.optim.Optimizer | None = None
    shared_name: bool = False
    """True if the file name lacks the actor's id, so that several actors could write to it."""
    gsp_rl_bound: float | None = None
    """If set, the module's `min_max_action` is read from the file, and defaults to this."""


def save(entries: Iterable[Checkpoint], owner: str | None = None, progress: Progress | None = None) -> None:
    """If two checkpoints have the same path, the first is written. No file is replaced until all are written."""
    contents: dict[Path, bytes] = {}
    for entry in entries:
        require_finite(entry.module)
        weights = entry.module.state_dict()
        adam = entry.optimizer.state_dict()["state"] if type(entry.optimizer) is torch.optim.Adam else {}
        bound = entry.module.min_max_action if entry.gsp_rl_bound else None
        weights._metadata[_EXTRAS_KEY] = _Extras(
            owner=owner, progress=progress, bound=bound, moments=adam
        ).model_dump()
        torch.save(weights, stream := io.BytesIO())  # Given a path, torch reports a full disk as a RuntimeError.
        contents.setdefault(_file_to_write(entry, owner), stream.getvalue())
    write_atomically(contents)
    for file in contents:
        logger.info("Saved %s", file)


def load(entries: Sequence[Checkpoint], owner: str | None = None) -> Progress | None:
    """Every file is checked before anything changes. GSP-RL's own files hold no progress."""
    files = [_file_to_read(entry, owner) for entry in entries]
    contents = {file: _read(file) for file in dict.fromkeys(files)}
    for entry, file in zip(entries, files, strict=True):
        weights, extras = contents[file]
        _check_weights(file, weights, entry.module.state_dict())
        if entry.optimizer is not None:
            _check_adam_state(file, extras.moments, entry.optimizer)
    for entry, file in zip(entries, files, strict=True):
        weights, extras = contents[file]
        entry.module.load_state_dict(weights)
        if entry.gsp_rl_bound:
            entry.module.min_max_action = extras.bound or entry.gsp_rl_bound
        if type(entry.optimizer) is torch.optim.Adam:
            entry.optimizer.load_state_dict(entry.optimizer.state_dict() | {"state": extras.moments})
    return contents[files[-1]][1].progress if files else None


def _with_owner(file: Path, owner: str | None) -> Path:
    return file.with_name(f"{file.name}_{owner}")


def _file_to_read(entry: Checkpoint, owner: str | None) -> Path:
    file = _with_owner(entry.path, owner)
    return file if entry.shared_name and owner is not None and file.exists() else entry.path


def _file_to_write(entry: Checkpoint, owner: str | None) -> Path:
    """Appends the actor's id to a shared file name that another actor has already saved to."""
    if (path := _file_to_read(entry, owner)) != entry.path or not entry.shared_name or owner is None:
        return path
    try:
        taken = _read(entry.path)[1].owner not in (None, owner)
    except (FileNotFoundError, ValueError):
        taken = False
    return _with_owner(entry.path, owner) if taken else entry.path


def _read(file: Path) -> tuple[dict[str, Tensor], _Extras]:
    if not file.exists():
        raise FileNotFoundError(f"{file} is missing. Files are named {{path}}_{{network}}, often with the actor's id.")
    with file.open("rb") as stream:
        try:
            _check_crcs(stream)
            weights = torch.load(stream, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            # torch's own message advises loading the file unsafely.
            raise ValueError(f"{file} is refused: it is not plain weights, and loading it could run code.") from None
        except Exception as error:  # zipfile and pickle raise many unrelated types for a corrupt file.
            raise ValueError(f"{file} is cut short, damaged, or not a torch file.") from error
    if not isinstance(weights, dict) or not all(map(_is_dense_float, weights.values())):
        raise ValueError(f"{file} is not a state dict of floating-point tensors.")
    metadata = getattr(weights, "_metadata", None)
    extras = metadata.get(_EXTRAS_KEY, {}) if isinstance(metadata, dict) else {}
    version = extras.get("format_version") if isinstance(extras, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ValueError(f"{file} has format {version}, newer than this release's {FORMAT_VERSION}; upgrade.")
    try:
        return dict(weights), _Extras.model_validate(extras)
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


def _is_dense_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.is_cpu and value.layout == torch.strided


def _check_weights(file: Path, saved: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
    if extra := sorted({str(name).rpartition(".")[0] or str(name) for name in saved if name not in expected}):
        raise ValueError(
            f"{file} has layers that this network lacks: {', '.join(extra)}. It is of another network or size, or "
            "has the LayerNorm or dueling layers that came after GSP-RL 1.2.0, which are not supported."
        )
    for name, tensor in expected.items():
        found = tuple(saved[name].shape) if name in saved else "absent"
        if found != tuple(tensor.shape):
            raise ValueError(f"{file} does not fit: {name} is {found} in it, and {tuple(tensor.shape)} here.")
        if not saved[name].to(tensor.dtype).isfinite().all():
            raise ValueError(f"{file} has NaN or infinite values in {name}: its training had diverged.")


def _check_adam_state(file: Path, adam: Mapping[int, Mapping[str, Tensor]], optimizer: torch.optim.Optimizer) -> None:
    shapes = dict(enumerate(weight.shape for group in optimizer.param_groups for weight in group["params"]))
    for index, state in adam.items():
        wanted = {"step": torch.Size(), "exp_avg": shapes.get(index), "exp_avg_sq": shapes.get(index)}
        if not all(_is_dense_float(state.get(name)) and state[name].shape == shape for name, shape in wanted.items()):
            raise ValueError(f"{file} holds the state of an optimizer that does not fit this network's.")
