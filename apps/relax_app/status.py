"""A run folder's `status.json`, and `train-llm status RUN`, which describes it."""

import json
import time
from pathlib import Path
from typing import Any

from relax_core import InputError
from runkit import Checkpoints, check_is_run, has_signature, read_metrics, scrubbed, write_atomically

STATUS = "status.json"
FORMAT_VERSION = 1
_SILENCE_SECONDS = 30
_PIDS_SHOWN = 8


def write_status(run: Path, status: dict[str, Any]) -> None:
    status = {"format_version": FORMAT_VERSION, **status, "restarts": scrubbed(status["restarts"])}
    write_atomically(run / STATUS, json.dumps(status))


def describe_run(run: Path) -> str:
    check_is_run(run)
    if has_signature(run / "summary.csv"):
        raise InputError(f"{run} holds a sweep. See its summary.csv, or name one of the folders in its runs/.")
    rows, saved = read_metrics(run), Checkpoints(run).steps()
    lines = [
        f"Last step logged: {rows[-1]['step'] if rows else 'none'}. Last checkpoint: {max(saved, default='none')}."
    ]
    if has_signature(run / STATUS):
        lines += _cluster(json.loads((run / STATUS).read_text(encoding="utf-8")))
    return "\n".join(lines) + "\n"


def _cluster(status: dict[str, Any]) -> list[str]:
    lines = [f"Restarted {cause}" for cause in status["restarts"]]
    if status["state"] == "ended":
        return [*lines, "The run on Ray has ended."]
    if (age := time.time() - status["time"]) > _SILENCE_SECONDS:
        lines.append(f"The driver has been silent for {age:.0f} s, and may have been killed. Its last report:")
    if status["state"] == "starting":
        up = [name for name, service in status["services"].items() if service["state"] == "up"]
        return [*lines, f"The services are starting. Up so far: {', '.join(up) or 'none'}."]
    lines += ["", f"{'service':<12}{'state':<12}{'version':<9}{'pids':<16}doing"]
    for name, service in status["services"].items():
        doing = service["doing"] + ([f"{service['requests']} requests"] if service.get("requests") else [])
        pids = ",".join(map(str, service["pids"][:_PIDS_SHOWN])) + ",..." * (len(service["pids"]) > _PIDS_SHOWN)
        lines.append(f"{name:<12}{service['state']:<12}{service.get('version', '-'):<9}{pids:<15} {', '.join(doing)}")
    depths = ", ".join(f"{groups} for step {step}" for step, groups in status["bus"].items())
    scaling = [f"Scaling API: {status['url']}"] if status["url"] else []
    return [*lines, "", f"Groups on the bus: {depths or 'unknown'}.", _waiting(status), *scaling]


def _waiting(status: dict[str, Any]) -> str:
    services = status["services"]
    if restarting := [name for name, service in services.items() if service["state"] != "up"]:
        return f"The run waits for {', '.join(restarting)} to restart."
    calls = [(name, call.partition(" ")[0]) for name, service in services.items() for call in service["doing"]]
    # A stage in the trainer's processes is called as NAME.METHOD.
    busy = dict.fromkeys(method.rpartition(".")[0] or name for name, method in calls)
    sampling = "rollout" in busy
    if "actor" in busy:
        return "Sampling and training overlap." if sampling else "Sampling waits for the trainer's next weights."
    if not sampling:
        return f"The trainer waits for {', '.join(busy) or 'the driver'}."
    engines = [service for service in services.values() if "requests" in service]
    if not engines:
        return "The trainer waits for samples, which wait for an engine to start."
    cause = "the engines" if any(engine["requests"] for engine in engines) else "rewards"
    return f"The trainer waits for the rollout role, which waits for {cause}."
