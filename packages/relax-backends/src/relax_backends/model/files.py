"""A model's files, in a folder or at one commit of a hub repository. Imports without torch."""

import json
import logging
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import huggingface_hub as hub
from huggingface_hub import errors

from relax_backends.library_errors import as_input_error
from relax_backends.model import file_names
from relax_backends.model.file_names import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, WEIGHT_ENTRIES
from relax_core import InputError

logger = logging.getLogger(__name__)

NOT_A_MODEL = "{setting}: '{name}' is neither a model's folder nor a model that the Hugging Face hub serves"
_MAX_DOWNLOADS = 8


@dataclass(frozen=True)
class ModelFiles:
    name: str
    """A folder's absolute path, or a repository's id."""
    folder: Path
    """For a repository, its snapshot in the hub's cache, which holds only what was fetched."""
    commit: str | None = None

    @classmethod
    def locate(cls, name: str, setting: str) -> Self:
        """`name` is a folder, `owner/model` or `owner/model@revision`. Errors call it `setting`."""
        if (path := Path(name).expanduser()).exists():
            return cls(str(path.resolve()), path.resolve())
        if name.startswith(("/", ".", "~")):
            raise InputError(f"{setting}: there is no folder {name}. If the model has moved, give {setting} again.")
        repository, _, revision = name.partition("@")
        with as_input_error(NOT_A_MODEL.format(setting=setting, name=name)):
            snapshot = _snapshot(repository, revision or None)
        return cls(repository, snapshot, snapshot.name)

    @property
    def pinned_name(self) -> str:
        """A name that gives these files whatever is pushed to the repository later."""
        return f"{self.name}@{self.commit}" if self.commit else self.name

    def find(self, patterns: Iterable[str], *, needed: bool = True) -> list[str]:
        """Download the files that match into `folder`, and return their names.

        A failed download raises an error. While offline, files that are not `needed` are skipped instead.
        """
        patterns = list(patterns)
        if self.commit:
            known = [name for name in patterns if "*" not in name] if self._listing is None else self._listing
            wanted = [name for name in known if any(fnmatchcase(name, pattern) for pattern in patterns)]
            with ThreadPoolExecutor(_MAX_DOWNLOADS) as pool:
                list(pool.map(lambda name: self._fetch(name, needed), wanted))
        found = (file for pattern in patterns for file in sorted(self.folder.glob(pattern)) if file.is_file())
        return list(dict.fromkeys(file.relative_to(self.folder).as_posix() for file in found))

    def read_json(self, name: str) -> dict[str, Any]:
        """Empty if the model has no such file."""
        if not self.find([name]):
            return {}
        with as_input_error(f"Cannot read {name} of {self.name}"):
            return dict(json.loads((self.folder / name).read_bytes()))

    def has(self, name: str) -> bool:
        """Whether the file exists. This downloads nothing, so it is cheap for weight files too."""
        if (self.folder / name).is_file() or not self.commit:
            return (self.folder / name).is_file()
        if self._listing is not None:
            return name in self._listing
        if self._is_known_absent(name) or self._trust_cache:
            return False
        with as_input_error(f"Cannot ask the hub whether {self.name} has {name}"):
            return bool(hub.file_exists(self.name, name, revision=self.commit))

    def weight_names(self) -> list[str]:
        """The files that transformers loads the weights from. None of them is downloaded."""
        stated = self.read_json(CONFIG).get("transformers_weights")
        entry = next(filter(self.has, [stated] if stated else WEIGHT_ENTRIES), None)
        if entry is None or not entry.endswith(".json"):
            return [entry] if entry else []
        with as_input_error(f"Cannot read {entry} of {self.name}"):
            return sorted(set(self.read_json(entry)["weight_map"].values()))

    def fetch_weights(self, names: Iterable[str] | None = None) -> list[Path]:
        names = self.weight_names() if names is None else list(names)
        if missing := set(names) - set(self.find(names)):
            raise InputError(f"{self.name} lacks {min(missing)}, which holds some of its weights.")
        return [self.folder / name for name in names]

    def weight_bytes(self) -> int:
        """The weight files' total size. A file that is neither local nor listed by the hub counts as 0."""
        here = {name: self.folder / name for name in self.weight_names()}
        listed = (self._listing or {}) if self.commit else {}
        return sum(file.stat().st_size if file.is_file() else listed.get(name, 0) for name, file in here.items())

    @cached_property
    def _listing(self) -> dict[str, int] | None:
        """Each file's size. None if the hub gives no list and none is cached: files are then asked for by name."""
        with suppress(errors.CachedRepoTreeNotFoundError):
            return self._cached_listing()
        with suppress(OSError, errors.CachedRepoTreeNotFoundError):
            # This caches the list, so a download that fails now is still known to be missing when offline.
            hub.snapshot_download(self.name, revision=self.commit, allow_patterns=[CONFIG, ADAPTER_CONFIG])
            return self._cached_listing()
        return None

    def _cached_listing(self) -> dict[str, int]:
        return {file.path: file.size for file in hub.get_cached_repo_tree(self.name, revision=self.commit)}

    @cached_property
    def _trust_cache(self) -> bool:
        """Whether to assume that a snapshot with no file list is complete: it has weights, and the hub is offline."""
        has_weights = any((self.folder / name).is_file() for name in (*WEIGHT_ENTRIES, *ADAPTER_WEIGHTS))
        return has_weights and self._is_offline

    @cached_property
    def _is_offline(self) -> bool:
        try:
            hub.get_hf_file_metadata(hub.hf_hub_url(self.name, CONFIG, revision=self.commit))
        except Exception as error:  # A failed connection raises the errors of the hub's own HTTP library.
            return not isinstance(error, errors.RemoteEntryNotFoundError)
        return False

    def _is_known_absent(self, name: str) -> bool:
        # The hub returns a path, None for a file that it knows nothing of, or a sentinel for one known to be absent.
        return not isinstance(hub.try_to_load_from_cache(self.name, name, revision=self.commit), str | None)

    def _fetch(self, name: str, needed: bool) -> None:
        is_listed = self._listing is not None
        if (self.folder / name).is_file() or (not is_listed and (self._is_known_absent(name) or self._trust_cache)):
            return
        if not needed and self._is_offline:
            if is_listed:
                logger.warning(
                    "%s of %s is not cached and the hub is out of reach, so it is left out.", name, self.name
                )
            return
        unlisted = () if is_listed else (errors.RemoteEntryNotFoundError,)
        cause = f"Cannot download {name} of {self.name}. Try again once the hub answers"
        with as_input_error(cause), suppress(*unlisted):
            hub.hf_hub_download(self.name, name, revision=self.commit)


def source_of(sources: Sequence[ModelFiles], names: Sequence[str]) -> ModelFiles:
    """The first source that has any of these files, or else the last source."""
    return next((files for files in sources[:-1] if any(map(files.has, names))), sources[-1])


def tokenizer_source(sources: Sequence[ModelFiles]) -> ModelFiles:
    return source_of(sources, ("tokenizer.json", "tokenizer.model", "vocab.json"))


def _snapshot(repository: str, revision: str | None) -> Path:
    """The cache folder of the commit that `revision` names. While offline, this is the last commit seen for it."""
    was_adapter = isinstance(hub.try_to_load_from_cache(repository, ADAPTER_CONFIG, revision=revision), str)
    likely, other = (ADAPTER_CONFIG, CONFIG) if was_adapter else (CONFIG, ADAPTER_CONFIG)
    with suppress(errors.RemoteEntryNotFoundError):
        return Path(hub.hf_hub_download(repository, likely, revision=revision)).parent
    return Path(hub.hf_hub_download(repository, other, revision=revision)).parent


def model_files_in(folder: Path) -> set[Path]:
    found = {file for pattern in file_names.ALL for file in folder.glob(pattern)}
    if any(file.name.startswith("consolidated") for file in found):
        found.add(folder / "params.json")  # Mistral's own format has its config under this common name.
    with suppress(InputError):  # An index may give its shards any names.
        shards = ModelFiles(str(folder), folder).weight_names()
        found |= {file for file in folder.glob("*.safetensors") if file.name in shards}
    return {file for file in found if file.is_file() or file.is_symlink()}


def holds_a_model(found: set[Path]) -> bool:
    """Whether any of these files can only be a model's."""
    if any(file.name not in file_names.COMMON for file in found):
        return True
    return any(file.is_file() and b'"model_type"' in file.read_bytes() for file in found)
