"""The names of a run's files, whether a folder is a run, and which of its files the run wrote.

A folder of format 1 has no manifest, nor has a copy made without hidden files. Their files are recognised by content.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from runkit.checkpoint_record import STATE, CheckpointRecord
from runkit.config_file import FORMAT_PREFIX, read_config
from runkit.errors import UsageError
from runkit.json_lines import read_lines
from runkit.manifest import FORMAT_VERSION, MANIFEST, Manifest

CONFIG = "config.yaml"
PLAN = "plan.json"
REPORT = "report.html"
METRICS = "metrics.jsonl"
TENSORBOARD = "tensorboard"
SAMPLES = "samples"
EVALUATIONS = "evaluations"
PREVIEWS = "previews"
PREVIEW_NAME = re.compile(r"[0-9a-f]{64}\.(jpg|wav)")
CHECKPOINTS = "checkpoints"
CHECKPOINT_NAME = re.compile(r"step-([0-9]{6}|[1-9][0-9]{6,})")
LOCK = ".runkit-lock"
STAGING = ".runkit-staging"
# These are also written without the lock or the manifest, so they are always recognised by content.
VIEWS = (REPORT, "status.json", "trace.json")

_SIGNATURES = {
    CONFIG: rf"\A{FORMAT_PREFIX}([0-9]+)",
    PLAN: r'\A\{"format_version": [0-9]+, "plan": \{',
    METRICS: r'\A\{"step": [0-9]+, "seconds": ',
    # The second form is that of format 1.
    REPORT: r'<meta name="generator" content="runkit">|--page: #f6f7f9; --card: #fff; --ink: #1b2230;',
    "status.json": r'\A\{"format_version": [0-9]+, "time": [0-9.]+, "version": ',
    "trace.json": r'\A\[\n\{"ph": "M", "name": "process_name", ',
    "results.jsonl": r'\A\{"error": ',
    "summary.csv": r"\Arun,(.*,)?seed,status,error\b",
    "plot.svg": r'data-generator="runkit"|Held-out (success|return) while training|Final (success|return)',
    SAMPLES: r'\A\{"prompt": .*"response": .*"trajectory": ',
}
_SWEEP_FILES = ("results.jsonl", "summary.csv", "plot.svg")
_SWEEP_RUN = re.compile(r"(.*_)?seed-[0-9]+")
_TRAINER_FILES = ("trainer.json", "loop.safetensors")
_BYTES_READ = 1 << 20


def sample_name(step: int, directory: str = SAMPLES) -> str:
    """`directory` is SAMPLES for training, or EVALUATIONS."""
    return f"{directory}/{step}.jsonl"


def sample_steps(folder: Path, directory: str = SAMPLES) -> list[int]:
    stems = (file.stem for file in (folder / directory).glob("*.jsonl"))
    return sorted(int(stem) for stem in stems if re.fullmatch("0|[1-9][0-9]*", stem))


def is_run(path: Path) -> bool:
    """A config.yaml is not enough, because it may be the user's own or a copy of a run's."""
    if not (path / CONFIG).is_file():
        return False
    if has_signature(path / PLAN):
        return True
    has_header = has_signature(path / CONFIG)
    if (path / MANIFEST).is_file():
        manifest = Manifest.read(path)
        return CONFIG in manifest.names and (has_header or not manifest.started)
    return has_header and ((path / LOCK).exists() or has_signature(path / "results.jsonl") or any(_checkpoints(path)))


def check_is_run(path: Path) -> None:
    if not is_run(path):
        lack = f"no run wrote its {CONFIG} there" if (path / CONFIG).is_file() else f"it has no {CONFIG}"
        raise UsageError(f"{path} is not a run folder: {lack if path.is_dir() else 'there is no such folder'}")
    if (header := _signature(path / CONFIG, CONFIG)) and (version := int(header[1])) > FORMAT_VERSION:
        raise UsageError(f"{path} has format {version}, newer than this release's {FORMAT_VERSION}; upgrade")


def manifest_of(path: Path) -> Manifest:
    """What a run wrote in this folder, which may be nothing. Reading it changes nothing."""
    if not (path / MANIFEST).is_file():
        if not is_run(path):
            return Manifest(path)
        names = {CONFIG, *_recognised(path)}
        manifest = Manifest(path, names, started=True, saved=any(_checkpoints(path)) or _checkpoint_was_due(path))
    elif (manifest := Manifest.read(path)).started and not is_run(path):
        # `rm RUN/*` leaves hidden files, so the folder may have been put to another use since.
        manifest.names &= set(_recognised(path))
        manifest.started = bool(manifest.names)
    manifest.names.difference_update(VIEWS)
    manifest.names.update(name for name in VIEWS if may_replace(path / name, name) and (path / name).exists())
    return manifest


def has_signature(file: Path, kind: str | None = None) -> bool:
    """Whether the content looks like that of a run's file named `kind`, by default the file's own name."""
    return _signature(file, kind or file.name) is not None


def may_replace(file: Path, kind: str) -> bool:
    return not file.exists() or has_signature(file, kind) or (file.is_file() and not file.stat().st_size)


def _signature(file: Path, kind: str) -> re.Match[bytes] | None:
    if not file.is_file():
        return None
    with file.open("rb") as stream:
        return re.search(_SIGNATURES[kind].encode(), stream.read(_BYTES_READ))


def _recognised(path: Path) -> Iterator[str]:
    yield from (name for name in (PLAN, METRICS, *_SWEEP_FILES) if has_signature(path / name))
    yield from _checkpoints(path)
    logged = set(_logged_steps(path))
    for step in sample_steps(path):
        # A step's samples are written just before its metrics.
        is_next = step == max(logged, default=0) + 1 and has_signature(path / sample_name(step), SAMPLES)
        if step in logged or is_next:
            yield sample_name(step)
    evaluations = (sample_name(step, EVALUATIONS) for step in sample_steps(path, EVALUATIONS))
    yield from (name for name in evaluations if has_signature(path / name, SAMPLES))
    yield from (f"{PREVIEWS}/{file.name}" for file in path.glob(f"{PREVIEWS}/*") if PREVIEW_NAME.fullmatch(file.name))
    yield from (f"{TENSORBOARD}/{file.name}" for file in path.glob(f"{TENSORBOARD}/events.out.tfevents.*.runkit"))
    if any(has_signature(path / name) for name in _SWEEP_FILES):
        for run in path.glob("runs/*"):
            if _SWEEP_RUN.fullmatch(run.name) and (is_run(run) or (run / LOCK).exists()):
                yield from (f"runs/{run.name}/", f"logs/{run.name}.log")
        for lock in path.glob("logs/.*seed-*.lock"):
            yield from (f"logs/{lock.name}", f"logs/{lock.stem[1:]}.log")


def _checkpoints(path: Path) -> Iterator[str]:
    for directory in (path / CHECKPOINTS).iterdir() if (path / CHECKPOINTS).is_dir() else ():
        if not CHECKPOINT_NAME.fullmatch(name := directory.name.removeprefix(".replaced-")):
            continue
        try:
            files = [STATE, *CheckpointRecord.read(directory).files]
        except UsageError:
            # A damaged checkpoint, or a link to an absent one, is the run's too.
            is_ours = not directory.exists() or any((directory / file).exists() for file in _TRAINER_FILES)
            files = [STATE] if is_ours else []
        yield from (f"{CHECKPOINTS}/{name}/{file}" for file in files)


def _checkpoint_was_due(path: Path) -> bool:
    """Whether a run that has no checkpoint got far enough that it must have had one."""
    if any(path.glob(f"{CHECKPOINTS}/.partial-*")) or not (last := max(_logged_steps(path), default=0)):
        return False
    settings = read_config(path / CONFIG).values
    intervals = ("save_interval", "eval_interval", "num_rollout", "num_steps")
    first = min((settings[key] for key in intervals if isinstance(settings.get(key), int)), default=0)
    # A run writes its report as it ends, after saving.
    return not settings.get("eval_only") and (last >= first or (path / REPORT).exists())


def _logged_steps(path: Path) -> list[int]:
    with suppress(UsageError):
        if has_signature(path / METRICS):
            return [row["step"] for row in read_lines(path / METRICS) if isinstance(row.get("step"), int)]
    return []
