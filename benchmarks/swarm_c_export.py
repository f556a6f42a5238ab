"""The C export's flash and RAM on a Cortex-M4, and how closely trained runs' exports follow the trainer.

    python benchmarks/swarm_c_export.py sizes [--qemu]
    python benchmarks/swarm_c_export.py agreement RUN... [--episodes 1000]

`sizes` needs Debian's gcc-arm-none-eabi. With --qemu it also runs each build under qemu-system-arm, and fails unless
every message, action and memory has the bits that this machine's build gives.
"""

import argparse
import re
import runpy
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from gsp_agents import Actor, BuiltinEnvironment
from swarm_app import train
from swarm_app.checkpoint import ACTOR, Checkpoint
from swarm_sim import Transport, TransportConfig, drive_to_goal

HERE = Path(__file__).resolve().parent
EXAMPLE = runpy.run_path(str(HERE.parent / "examples" / "c_robots.py"))
STRICT = EXAMPLE["COMPILER"][1:]
CORTEX_M4 = ["arm-none-eabi-gcc", *STRICT, "-Os", "-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard"]
CORTEX_M4 += ["-mfpu=fpv4-sp-d16", "-ffreestanding", "-nostdlib"]
QEMU = ["qemu-system-arm", "-machine", "mps2-an386", "-display", "none", "-nic", "none"]
QEMU += ["-chardev", "file,id=out,path=board.txt", "-semihosting-config", "enable=on,chardev=out", "-kernel"]
FORMS = {
    "The default": {},
    "`--no-gsp`": {"gsp": False},
    "`--neighbors`": {"neighbors": True},
    "`--broadcast`, 32 robots": {"broadcast": True, "num_robots": 32},
    "`--use-lstm`": {"use_lstm": True},
    "`--recurrent`": {"recurrent": True},
    "`--attention`": {"attention": True},
    "`--learning-scheme TD3`": {"learning_scheme": "TD3"},
    "`--learning-scheme RDDPG --attention`": {"learning_scheme": "RDDPG", "attention": True},
}
WEIGHTS, RECORDED_STEPS = ("float32", "int8"), 40


def output_of(*command: str | Path, folder: Path) -> str:
    run = subprocess.run(command, cwd=folder, check=True, text=True, timeout=120, capture_output=True)
    return run.stdout


def exported(run: Path, weights: str, folder: Path) -> Path:
    train(load=run, export_only=True, export_c=folder / weights, export_c_weights=weights)
    return folder / weights


def flash_and_ram(folder: Path) -> tuple[int, int, int]:
    """Flash, one robot's state and the deepest stack, in bytes. It is linked with no library at all."""
    (folder / "state.c").write_text('#include "policy.h"\npolicy_state state;\n')
    output_of(*CORTEX_M4, "-fcallgraph-info=su", "-c", "policy.c", "state.c", folder=folder)
    output_of(*CORTEX_M4, "-Wl,--entry=policy_act", "policy.o", "state.o", "-o", "policy.elf", folder=folder)
    text, data, bss = map(int, output_of("arm-none-eabi-size", "policy.elf", folder=folder).split()[6:9])
    graph = (folder / "policy.ci").read_text()
    frames = {name: int(size) for name, size in re.findall(r'title: "([^"]+)".*?(\d+) bytes \(static\)', graph)}
    calls = re.findall(r'sourcename: "([^"]+)" targetname: "([^"]+)"', graph)

    def depth(function: str) -> int:
        return frames[function] + max((depth(called) for caller, called in calls if caller == function), default=0)

    return text + data, data + bss, max(map(depth, frames))


def check_in_qemu(folder: Path) -> None:
    """On the raw readings of the scripted drive among obstacles."""
    task = EXAMPLE["Policy"](folder).task | {"prox_filter_angle_deg": 0, "num_obstacles": 4}
    simulator = Transport(TransportConfig(**task), 1, continuous=True)
    readings = [simulator.reset(0).observation]
    while len(readings) < RECORDED_STEPS:
        readings.append(simulator.step(drive_to_goal(readings[-1], simulator.config, continuous=True)).observation)
    (folder / "readings.inc").write_text(",\n".join(f"{each!s}f" for each in np.ravel(readings)))
    sources = [HERE / "swarm_c_export.c", "policy.c", "-I."]
    output_of("gcc", *STRICT, "-O2", *sources, "-o", "host", folder=folder)
    memory_map = "-Wl,--section-start=.vectors=0,-Ttext=0x100,-Tdata=0x20000000,--entry=start"
    output_of(*CORTEX_M4, *sources, memory_map, "-o", "board.elf", folder=folder)
    output_of(*QEMU, "board.elf", folder=folder)
    here, there = output_of("./host", folder=folder), (folder / "board.txt").read_text()
    if here != there or len(set(here.split())) != RECORDED_STEPS:
        raise SystemExit(f"The Cortex-M4 build gave\n{there}and this machine's\n{here}")


def sizes(qemu: bool) -> None:
    print("| Policy | Flash, float32 | Flash, int8 | State | Stack |\n|---|---:|---:|---:|---:|")
    for name, settings in FORMS.items():
        with tempfile.TemporaryDirectory() as scratch:
            run = Path(scratch) / "run"
            train(**settings, num_steps=1200, num_worlds=4, eval_episodes=1, compile=False, device="cpu", save=run)
            folders = [exported(run, weights, Path(scratch)) for weights in WEIGHTS]
            flash, state, stack = zip(*map(flash_and_ram, folders), strict=True)
            for folder in folders if qemu else ():
                check_in_qemu(folder)
        print(f"| {name} | {flash[0]:,} | {flash[1]:,} | {max(state):,} | {max(stack):,} |", flush=True)


def share_of_same_actions(actor: Actor, policy: Any, episodes: int) -> float:
    """In the trainer's own episodes, with the C on raw readings. Continuous ones may differ by 1% of their range."""
    config, continuous = TransportConfig(**policy.task), not actor.spec.action_count
    masked, raw = (
        BuiltinEnvironment(config.model_copy(update=changes), episodes, continuous=continuous)
        for changes in ({}, {"prox_filter_angle_deg": 0})
    )
    trainer, teams = actor.team(episodes), [EXAMPLE["Team"](policy, config.num_robots) for _ in range(episodes)]
    tolerance, same = 0.02 * config.min_max_action * continuous, []
    for environment in (masked, raw):
        environment.reset(0, held_out=True)
    while True:
        step, sensed = masked.receive(), raw.receive()
        actions, running = trainer(step), ~step.ended
        for row in np.flatnonzero(running):
            found = teams[step.world_ids[row]].act(sensed.observation[row], step.alive[row], step.robot_states[row])
            same += list((np.abs(found - actions[row]) <= tolerance).reshape(len(found), -1).all(axis=1))
        if not running.any():
            return float(np.mean(same))
        for environment in (masked, raw):
            environment.send(step.world_ids[running], actions[running])


def agreement(runs: list[Path], episodes: int) -> None:
    print("| Run | Policy | Same actions | Success | Return |\n|---|---|---:|---:|---:|")
    for run in runs:
        (row,) = train(load=run, eval_only=True, eval_episodes=episodes).metrics
        print(f"| {run.name} | The trainer | | {row['eval/success_rate']:.3f} | {row['eval/return']:,.1f} |")
        actor = Actor.load(Checkpoint.read(run).directory / ACTOR, device="cpu")
        for weights in WEIGHTS:
            with tempfile.TemporaryDirectory() as scratch:
                policy = EXAMPLE["Policy"](exported(run, weights, Path(scratch)))
            same, (successes, returns) = (
                share_of_same_actions(actor, policy, episodes),
                EXAMPLE["drive"](policy, {}, episodes),
            )
            print(f"| | C, {weights} | {same:.3%} | {successes.mean():.3f} | {returns.mean():,.1f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    of_sizes, of_agreement = commands.add_parser("sizes"), commands.add_parser("agreement")
    of_sizes.add_argument("--qemu", action="store_true")
    of_sizes.set_defaults(measure=sizes)
    of_agreement.add_argument("runs", type=Path, nargs="+")
    of_agreement.add_argument("--episodes", type=int, default=1000)
    of_agreement.set_defaults(measure=agreement)
    arguments = vars(parser.parse_args())
    arguments.pop("measure")(**arguments)
