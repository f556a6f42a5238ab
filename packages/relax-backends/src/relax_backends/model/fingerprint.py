"""Model fingerprints, which make sure that a run resumes with the model that it started from."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path

from xxhash import xxh3_128

from relax_backends.library_errors import as_input_error
from relax_backends.model import file_names
from relax_backends.model.files import ModelFiles

_HUB, _FOLDER = "hub:", "xxh3:"
_SPAN, _BLOCK, _READERS = 2**28, 2**22, 8
# These keys only record a model's origin, except the chat template, which the prompts' fingerprint covers.
_IGNORED_KEYS = {"transformers_version", "peft_version", "_name_or_path", "base_model_name_or_path", "chat_template"}


def fingerprint(files: ModelFiles) -> str:
    """A repository's commit, or hashes of every byte of a folder's weights and of its config and tokenizer."""
    if files.commit:
        return _HUB + files.pinned_name
    weights = files.fetch_weights(files.weight_names() or files.find(file_names.ADAPTER_WEIGHTS))
    with as_input_error(f"Cannot read the weights of {files.name}"):
        # The reference and the critic are often the policy's own files, which are then read once.
        stamps = tuple((file, (status := file.stat()).st_size, status.st_ctime_ns) for file in weights)
        hashed = _weights_hash(stamps)
    return f"{_FOLDER}{hashed}:{_settings_hash(files)}"


def difference(stored: str, current: str, files: ModelFiles) -> str | None:
    """Describe how the `current` fingerprint differs from the `stored` one, or return None if they match."""
    if not stored.startswith((_HUB, _FOLDER)):
        return None if "+" not in current and stored == _first_format(files) else "it has other weights"
    before, now = stored.split("+"), current.split("+")
    if len(before) != len(now):
        return f"the run began from {'a whole model' if len(before) == 1 else 'an adapter'}"
    for old, new in zip(before, now, strict=True):
        if old == new:
            continue
        if old.startswith(_HUB):
            return f"the run began with {old.removeprefix(_HUB)}"
        if old.rpartition(":")[0] == new.rpartition(":")[0]:
            return "it has the same weights, but another config, tokenizer, processor or stop token"
        return "it has other weights"
    return None


@lru_cache(maxsize=8)
def _weights_hash(stamps: tuple[tuple[Path, int, int], ...]) -> str:
    spans = [(file, start) for file, size, _ in stamps for start in range(0, size, _SPAN)]
    with ThreadPoolExecutor(_READERS) as pool:
        return xxh3_128(b"".join(pool.map(lambda span: _span_hash(*span), spans))).hexdigest()


def _span_hash(file: Path, start: int) -> bytes:
    digest = xxh3_128()
    with file.open("rb") as stream:
        stream.seek(start)
        while stream.tell() < start + _SPAN and (block := stream.read(_BLOCK)):
            digest.update(block)
    return digest.digest()


def _settings_hash(files: ModelFiles) -> str:
    names = (file_names.CONFIG, file_names.ADAPTER_CONFIG, *file_names.TOKENIZER, *file_names.PROCESSOR)
    stated = [{k: v for k, v in files.read_json(name).items() if k not in _IGNORED_KEYS} for name in names]
    stop_tokens = files.read_json(file_names.GENERATION_CONFIG).get("eos_token_id")
    digest = xxh3_128(json.dumps([stated, stop_tokens], sort_keys=True).encode())
    if not files.has("tokenizer.json"):
        for name in files.find(file_names.VOCABULARY):
            digest.update((files.folder / name).read_bytes())
    return digest.hexdigest()


def _first_format(files: ModelFiles) -> str:
    """What the first release stored: a hub model's name, or a hash of the ends of a folder's weight files."""
    if files.commit:
        return files.name
    digest = hashlib.sha256()
    for path in sorted([*files.folder.glob("*.safetensors"), *files.folder.glob("pytorch_model*.bin")]):
        with path.open("rb") as file:
            digest.update(file.read(2**20))
            file.seek(max(0, path.stat().st_size - 2**20))
            digest.update(file.read())
    return digest.hexdigest()
