"""The checkpoint format of every trainer. Each rank writes one shard, with a run of rows of every tensor.

A single shard's file names have no suffix. Format 1 had only that case, so it is read in the same way.
In format 3, which Megatron writes, a shard has whichever blocks of the tensors its rank held.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from xxhash import xxh3_64

from relax_backends.library_errors import as_input_error, writing
from relax_backends.model.adapters import adapter_shapes, is_adapter, rank_and_targets
from relax_backends.model.spec import ModelSpec
from relax_backends.trainer.blocks import block_tensors
from relax_backends.trainer.migration import text_only_migration
from relax_core import InputError, RunError

FORMAT_VERSION = 3
_BY_ROWS = 2
REFERENCE = "reference"
"""The folder, within a checkpoint, of a reference model that moves."""
_HEADER = "trainer.json"
_METADATA_KEYS = {"format_version", "updates", "ranks", "lora_alpha"}
_CRITIC = "critic"
_SHARED_FOLDER_HINT = "Every trainer rank must save to, and load from, a folder that they all share."
_KINDS = ("model", "optimizer")


@dataclass(frozen=True, kw_only=True)
class TrainerState:
    """float32 weights, Adam's tensors as `PARAMETER/KIND`, and how many updates made them."""

    weights: dict[str, Tensor]
    optimizer: dict[str, Tensor]
    updates: int
    lora_alpha: float | None = None
    computed_dtype: torch.dtype = torch.float32
    in_blocks: bool = False
    """Whether the keys are those of `block_key`."""


def write_shard(directory: Path, state: TrainerState, rank: int = 0, ranks: int = 1) -> None:
    for name, weight in state.weights.items():
        if weight.numel() and not torch.stack(weight.detach().aminmax()).isfinite().all():
            raise RunError(
                f"{name.partition('[')[0]} is not finite after update {state.updates}, so it was not saved. "
                "Resume with a lower --lr."
            )
    suffix = _suffix(rank, ranks)
    lora = {"lora_alpha": state.lora_alpha} if state.lora_alpha else {}
    version = FORMAT_VERSION if state.in_blocks else _BY_ROWS
    metadata = {"format_version": version, "updates": state.updates, "ranks": ranks, **lora}
    directory.mkdir(parents=True, exist_ok=True)
    # The JSON file marks a shard as complete, so it is removed first and written last.
    manifest = directory / f"trainer{suffix}.json"
    manifest.unlink(missing_ok=True)
    checksums, header = {}, {"computed_dtype": str(state.computed_dtype)}
    for kind, tensors in zip(_KINDS, (state.weights, state.optimizer), strict=True):
        with writing(file := directory / f"{kind}{suffix}.safetensors"):
            save_file({name: tensor.detach().contiguous() for name, tensor in tensors.items()}, file, header)
        checksums[kind] = _checksum(file, metadata)
    with writing(manifest):
        manifest.write_text(json.dumps(metadata | {"checksums": checksums}))
    if rank == 0 and ranks > 1:
        with writing(directory / _HEADER):
            (directory / _HEADER).write_text(json.dumps(metadata))


class Checkpoint:
    """A checkpoint of any number of ranks. Opening it checks that every shard is there, and reads no tensor.

    With a `spec`, its tensors have the names that the spec's model gives them.
    """

    def __init__(self, directory: Path, spec: ModelSpec | None = None) -> None:
        self._directory = directory
        self._metadata, checksums = self._read_json(_HEADER)
        with self._reading(_HEADER):
            self.updates, ranks = int(self._metadata["updates"]), int(self._metadata.get("ranks", 1))
            self._lora_alpha = float(self._metadata.get("lora_alpha", 0))
        self._suffixes = [_suffix(rank, ranks) for rank in range(max(ranks, 1))]
        self._checksums = {suffix: self._shard_checksums(suffix) if suffix else checksums for suffix in self._suffixes}
        self._weights = self._open("model")
        self._migration = spec and text_only_migration(spec, self._weights)
        if self._migration:
            self._weights = self._migration.weights(self._weights)
        with self._reading():
            self.shapes = {name: _full_shape(shards) for name, shards in self._weights.items()}

    @property
    def computed_dtype(self) -> torch.dtype:
        """The dtype that the trainer computed in. float32 if the checkpoint does not say."""
        with self._reading(name := f"model{self._suffixes[0]}.safetensors"):
            header = safe_open(self._directory / name, "pt").metadata() or {}
        return torch.bfloat16 if header.get("computed_dtype") == str(torch.bfloat16) else torch.float32

    def verify(self, rank: int = 0, ranks: int = 1, kinds: Sequence[str] = _KINDS) -> None:
        """Raise InputError if a file fails its checksum. With several `ranks`, each checks a part of the files."""
        for suffix in self._suffixes[rank::ranks]:
            if (checksums := self._checksums[suffix]) is None:
                continue
            for kind in kinds:
                file = self._directory / f"{kind}{suffix}.safetensors"
                with self._reading(file.name):
                    if _checksum(file, self._metadata) != checksums.get(kind):
                        raise ValueError(
                            f"it or trainer{suffix}.json is damaged, as the checksum does not match; "
                            "restore them, or move this step's folder away to go on from an earlier one"
                        )

    def check_settings(self, spec: ModelSpec) -> None:
        """Raise InputError if `spec` has other LoRA or freezing settings. This loads no weights."""
        adapters = {name: shape for name, shape in self.shapes.items() if is_adapter(name)}
        wanted = (adapter_shapes(spec), spec.lora.adapter_alpha) if spec.lora else ({}, 0)
        if (adapters, self._lora_alpha) != wanted:
            raise InputError(f"{self._directory} was trained {self._lora_settings()}. Load it with the same settings.")
        if spec.media_family and not spec.lora:
            was_frozen = not any(name.startswith(spec.media_family.encoders) for name in self.shapes)
            if was_frozen != spec.freeze_encoders:
                how = "with" if was_frozen else "without"
                raise InputError(f"{self._directory} was trained {how} --freeze-encoders. Load it the same way.")

    def check_fits(self, spec: ModelSpec, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Raise InputError unless it holds exactly the parameters that `spec` trains, with these shapes."""
        self.check_settings(spec)
        self.check_shapes(spec, shapes)

    def check_shapes(self, spec: ModelSpec, shapes: Mapping[str, tuple[int, ...]]) -> None:
        if self.shapes != shapes:
            raise InputError(f"{self._directory} holds the weights of another model than {spec.name}.")

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Verify the weight files now, and return an iterator that reads one full tensor at a time."""
        self.verify(kinds=["model"])
        return ((name, self.read(name)) for name in self._weights)

    def optimizer_keys(self) -> list[str]:
        """`PARAMETER/KIND` of each of the optimizer's tensors, whose shapes this checks."""
        return list(self._optimizer_shards)

    def read(self, key: str, index: Sequence[slice] = ()) -> Tensor:
        """A weight or one of the optimizer's tensors, or only the block that `index` selects."""
        shards = self._weights.get(key) or self._optimizer_shards[key]
        rows = range(next(iter(_full_shape(shards)), 0))
        with self._reading():
            return _read(shards, rows[index[0]] if index else rows, index[1:])

    def state(self, rows: Mapping[str, slice]) -> TrainerState:
        """These rows of each parameter and of its optimizer state."""
        optimizer = {key: self.read(key, [rows[key.rpartition("/")[0]]]) for key in self._optimizer_shards}
        weights = {name: self.read(name, [rows[name]]) for name in self._weights}
        return TrainerState(weights=weights, optimizer=optimizer, updates=self.updates)

    @cached_property
    def _optimizer_shards(self) -> dict[str, list[Any]]:
        optimizer = self._open("optimizer")
        if self._migration:
            optimizer = self._migration.optimizer(optimizer)
        with self._reading():
            for key, shards in optimizer.items():
                if _full_shape(shards) not in ((), self.shapes[key.rpartition("/")[0]]):
                    raise ValueError(f"{key} has another shape than its parameter")
        return optimizer

    def _lora_settings(self) -> str:
        if not (adapters := {name: shape for name, shape in self.shapes.items() if is_adapter(name)}):
            return "without --lora-rank"
        rank, targets = rank_and_targets(adapters)
        return f"with --lora-rank {rank} --lora-alpha {self._lora_alpha:g} --lora-target-modules {' '.join(targets)}"

    def _read_json(self, name: str) -> tuple[dict[str, Any], dict[str, str] | None]:
        """The file's metadata, and its checksums if it has any."""
        with self._reading(name):
            metadata = json.loads((self._directory / name).read_bytes())
            is_newer = metadata["format_version"] > FORMAT_VERSION
        if is_newer:
            version = metadata["format_version"]
            raise InputError(f"{self._directory / name} was written by a newer release (format {version}). Upgrade.")
        with self._reading(name):
            checksums = dict(metadata.pop("checksums")) if "checksums" in metadata else None
            if unknown := metadata.keys() - _METADATA_KEYS:
                raise ValueError(f"it is damaged at '{unknown.pop()}'")
        return metadata, checksums

    def _shard_checksums(self, suffix: str) -> dict[str, str] | None:
        manifest = f"trainer{suffix}.json"
        for name in (f"model{suffix}.safetensors", f"optimizer{suffix}.safetensors", manifest):
            if not (self._directory / name).is_file():
                raise InputError(f"The checkpoint in {self._directory} lacks the shard {name}. {_SHARED_FOLDER_HINT}")
        metadata, checksums = self._read_json(manifest)
        with self._reading(manifest):
            if metadata != self._metadata:
                raise ValueError(f"it belongs to another save than {_HEADER}, or one of them is damaged")
        return checksums

    def _open(self, kind: str) -> dict[str, list[Any]]:
        """Each tensor's slice in each shard, without reading it."""
        files: list[Any] = []
        for name in (f"{kind}{suffix}.safetensors" for suffix in self._suffixes):
            with self._reading(name):
                files.append(safe_open(self._directory / name, "pt"))
        if self._metadata["format_version"] > _BY_ROWS:
            with self._reading():
                return {name: [tensor] for name, tensor in block_tensors(files).items()}
        names = sorted({name for file in files for name in file.keys()})  # noqa: SIM118
        with self._reading():
            return {name: [file.get_slice(name) for file in files] for name in names}

    def _reading(self, name: str = "") -> AbstractContextManager[None]:
        return as_input_error(f"Cannot read {name}{' of ' if name else ''}the checkpoint in {self._directory}")


def check_whole(directory: Path, *, critic: bool = False) -> None:
    """Raise unless every rank's shard of a save that has just ended is in `directory`. This reads no tensor."""
    for folder in (directory, *([directory / _CRITIC] if critic else ()), *directory.glob(REFERENCE)):
        try:
            if not (folder / _HEADER).is_file():
                raise InputError(f"The checkpoint in {folder} lacks {_HEADER}. {_SHARED_FOLDER_HINT}")
            Checkpoint(folder).optimizer_keys()
        except InputError as error:
            raise RunError(f"{error} This checkpoint is dropped, and the earlier ones are kept.") from error


def verify_checksums(directory: Path) -> None:
    """Raise InputError if any of the trainer's or the critic's files fails its checksum. This reads them all."""
    for folder in (directory, *filter(Path.exists, [directory / _CRITIC])):
        Checkpoint(folder).verify()


def _checksum(file: Path, metadata: Mapping[str, Any]) -> str:
    """XXH3-64 of the shard's metadata and then the file, so that it covers the JSON too."""
    digest: Any = xxh3_64(json.dumps(metadata, sort_keys=True).encode())
    with file.open("rb") as stream:
        return str(hashlib.file_digest(stream, lambda: digest).hexdigest())


def _suffix(rank: int, ranks: int) -> str:
    return f"-{rank + 1:05}-of-{ranks:05}" if ranks > 1 else ""


def _full_shape(shards: list[Any]) -> tuple[int, ...]:
    shapes = [shard.get_shape() for shard in shards]
    return (sum(shape[0] for shape in shapes), *shapes[0][1:]) if shapes[0] else ()


def _read(shards: list[Any], rows: range, within: Sequence[slice]) -> Tensor:
    if not (shape := shards[0].get_shape()):
        # Every shard has the same copy of a scalar, such as Adam's step count.
        scalar: Tensor = shards[0][...]
        return scalar
    parts: list[Tensor] = []
    first = 0
    for shard in shards:
        count = shard.get_shape()[0]
        start, stop = max(rows.start - first, 0), min(rows.stop - first, count)
        if start < stop:
            parts.append(shard[start:stop, *within])
        first += count
    return parts[0] if len(parts) == 1 else torch.cat(parts or [torch.empty(0, *shape[1:])])
