"""Writes a policy as ONNX or as C, and checks beforehand that it can be written."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from gsp_agents import Actor, check_c_export, check_export, exported_c_files, exported_files
from runkit import UsageError, check_writable
from swarm_app.config import SwarmConfig
from swarm_sim import TransportConfig

logger = logging.getLogger(__name__)


def check_folders(config: SwarmConfig, kinds: int) -> None:
    """Each kind of robot gets files of its own."""
    formats: dict[str, tuple[Callable[..., None], Callable[[Path], set[str]]]] = {
        "export_onnx": (partial(check_export, with_message=config.sends_messages), exported_files),
        "export_c": (check_c_export, exported_c_files),
    }
    for key in config.exports:
        folder, (check, earlier_files) = getattr(config, key), formats[key]
        check_writable(folder, key)
        try:
            check(folder, kinds=kinds)
        except (FileExistsError, ModuleNotFoundError) as error:
            raise UsageError(f"{key}: {error}") from None
        if not config.overwrite and earlier_files(folder):
            raise UsageError(f"{key}: {folder} already holds a policy. Replace it with --overwrite.")


def check_c_policy(config: SwarmConfig, actor: Actor) -> None:
    """Whether it has a form in C does not depend on its weights, so this need not wait for training."""
    if config.export_c:
        try:
            actor.export_c(config.export_c, dry_run=True)
        except ValueError as error:
            raise UsageError(f"export_c: {error}") from None


def export(config: SwarmConfig, actor: Actor) -> None:
    if folder := config.export_c:
        actor.export_c(folder, task=_task(config, actor), int8=config.export_c_weights == "int8")
        logger.info("C policy: %s", folder)
    if folder := config.export_onnx:
        actor.export_onnx(folder, task=_task(config, actor))
        logger.info("ONNX policy: %s", folder)


def _task(config: SwarmConfig, actor: Actor) -> dict[str, Any]:
    scenario = set(TransportConfig.model_fields) if actor.spec.transport else set()
    # The task must stay a valid TransportConfig, so it names the team that the export's `robots` describes.
    largest = config.model_copy(update={"num_robots": config.team_sizes[-1]})
    return largest.model_dump(mode="json", include=scenario)
