"""Writes a policy as ONNX or as C, and checks beforehand that the C can be written."""

import logging
from typing import Any

from gsp_agents import Actor, check_c_export, exported_c_files
from runkit import UsageError, check_writable
from swarm_app.config import SwarmConfig
from swarm_sim import TransportConfig

logger = logging.getLogger(__name__)


def check_c_folder(config: SwarmConfig, kinds: int) -> None:
    """Each kind of robot gets files of its own."""
    if not (folder := config.export_c):
        return
    check_writable(folder, "export_c")
    try:
        check_c_export(folder, kinds=kinds)
    except FileExistsError as error:
        raise UsageError(f"export_c: {error}") from None
    if not config.overwrite and exported_c_files(folder):
        raise UsageError(f"export_c: {folder} already holds a policy. Replace it with --overwrite.")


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
