"""The functions that a robot's firmware calls, around the code that is generated from `Robot`."""

import json
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from gsp_agents.c_export.constants import LARGEST_INTEGER, Constants
from gsp_agents.c_export.lowering import Lowered, lowered
from gsp_agents.c_export.source import c_function, c_source
from gsp_agents.c_export.trace import UnsupportedError
from gsp_agents.communication import neighbor_offsets
from gsp_agents.robot import Robot
from gsp_agents.sizes import ROBOT_STATE_SIZE

# This module writes the prefix of every public name as `$`, or `@` in capitals.
_AFTER_ME = "(sender - state->robot + state->robots) % state->robots"
_TASK_MACROS = ("action_repeat", "options_per_action")


class _Function(NamedTuple):
    comment: str
    signature: str
    lines: list[str]


class _Inbox(NamedTuple):
    """The latest of what each sender has sent."""

    name: str
    slots: int
    width: int
    is_pooled: bool
    is_senders_slot: str
    """A condition on `slot` and `sender`."""

    @property
    def silence(self) -> str:
        return "not_a_number()" if self.is_pooled else "0.0f"


class Interface:
    """Making one traces the robot, and raises UnsupportedError if that cannot be written in C."""

    def __init__(self, robot: Robot, name: str, task: Mapping[str, Any], *, int8: bool) -> None:
        self._robot, self._name, self._task = robot, name, task
        policy, spec = robot.policy, robot.spec
        self._has_integer_actions = bool(spec.action_count) or spec.integer_actions
        extremes = (*spec.action_low, *spec.action_high, spec.action_start + (spec.action_count or 0))
        if self._has_integer_actions and 2 * max(map(abs, extremes)) > LARGEST_INTEGER:
            raise UnsupportedError(f"its integer actions go beyond {LARGEST_INTEGER // 2:,}.")
        self._constants = constants = Constants(policy.state_dict(), int8=int8)
        shapes = {key: (1, *shape) for key, shape in robot.inputs.items()}
        shapes = {("memory" if key == "state" else key): shape for key, shape in shapes.items()}
        self._act = lowered(lambda *given: dict(zip(robot.outputs, robot.act(*given), strict=True)), shapes, constants)
        self._speak: Lowered | None = None
        if policy.sizes.message:

            def speak(*given: Tensor) -> dict[str, Tensor]:
                return {"message": robot.outgoing(*given)}

            inputs = {"observation": shapes["observation"], "prediction": (1, policy.sizes.predicted)}
            self._speak = lowered(speak, inputs, constants)
        self._memories = {"memory": policy.state_size, "prediction": policy.sizes.predicted}
        self._memories = {key: size for key, size in self._memories.items() if size}

    def header(self) -> str:
        sizes = {inbox.name: inbox.slots * inbox.width for inbox in self._inboxes()} | self._memories
        sizes["scratch"] = max(self._act.scratch, self._speak.scratch if self._speak else 0)
        members = ["int robot, robots;", *(f"float {name}[{size}];" for name, size in sizes.items())]
        sections = [
            "#ifndef @_H\n#define @_H\n\n#include <stdbool.h>\n#include <stdint.h>",
            '#ifdef __cplusplus\nextern "C" {\n#endif',
            "\n".join(f"#define @_{name} {value}" for name, value in self._macros().items()),
            _comment("All of one robot's memory. Only these functions should write to it.")
            + f"{c_function('typedef struct', members)} $_state;",
            *(f"{_comment(function.comment)}{function.signature};" for function in self._functions()),
            "#ifdef __cplusplus\n}\n#endif",
        ]
        return f"{self._named(sections)}\n\n{_task_comment(self._task)}#endif\n"

    def source(self) -> str:
        functions = [c_function(function.signature, function.lines) for function in self._functions()]
        return f'#include "{self._name}.h"\n\n' + c_source([self._named(functions)], self._constants)

    def _named(self, sections: Sequence[str]) -> str:
        return "\n\n".join(sections).replace("$", self._name).replace("@", self._name.upper())

    def _macros(self) -> dict[str, int]:
        spec, policy = self._robot.spec, self._robot.policy
        macros = {
            "ROBOTS": policy.spec.robots,
            "OBSERVATION_SIZE": spec.observation_size,
            "MESSAGE_SIZE": policy.sizes.message,
            "ACTION_SIZE": self._act.outputs["action"].layout.numel(),
            "ACTION_COUNT": spec.action_count or 0,
        }
        return macros | {key.upper(): self._task[key] for key in _TASK_MACROS if type(self._task.get(key)) is int}

    def _inboxes(self) -> Iterator[_Inbox]:
        config, sizes, pooled = self._robot.policy.config, self._robot.policy.sizes, self._robot.pooled
        if sizes.message:
            condition = f"slot == {_AFTER_ME}" if config.broadcast else "slot == sender"
            if config.neighbors:
                condition = "(state->robot + offsets[slot] - sender) % state->robots == 0"
            yield _Inbox("heard", sizes.senders, sizes.message, "heard" in pooled, condition)
        if sizes.others:
            yield _Inbox("others", sizes.others, ROBOT_STATE_SIZE, "others" in pooled, f"slot + 1 == {_AFTER_ME}")

    def _functions(self) -> Iterator[_Function]:
        yield self._reset()
        yield from map(self._receive, self._inboxes())
        if self._speak:
            yield self._speak_function(self._speak)
        yield self._act_function()

    def _reset(self) -> _Function:
        policy = self._robot.policy
        team, misfit = "The team may have any size", ""
        if policy.config.depends_on_team_size:
            team, misfit = "The team must have @_ROBOTS robots", " || robots != @_ROBOTS"
        elif self._robot.pooled:
            team, misfit = "The team may have up to @_ROBOTS robots", " || robots > @_ROBOTS"
        kinds = [str(number) for number, kind in enumerate(policy.spec.kind_of) if kind == self._robot.kind]
        fills = [(inbox.name, inbox.slots * inbox.width, inbox.silence) for inbox in self._inboxes()]
        fills += [(name, size, "0.0f") for name, size in self._memories.items()]
        return _Function(
            f"Begins an episode as number `robot`, counted from 0, of `robots`. {team}. Returns false if the numbers "
            "do not fit." + f" This file is for the kind of robot {', '.join(kinds)}." * bool(kinds),
            "bool $_reset($_state *state, int robot, int robots)",
            [
                f"if (robot < 0 || robot >= robots{misfit}) return false;",
                "state->robot = robot;",
                "state->robots = robots;",
                *(f"for (int i = 0; i < {size}; i++) state->{name}[i] = {value};" for name, size, value in fills),
                "return true;",
            ],
        )

    def _receive(self, inbox: _Inbox) -> _Function:
        is_message, config, width = inbox.name == "heard", self._robot.policy.config, inbox.width
        function, given, what = ("hear", "message", "message") if is_message else ("locate", "motion", "x, y, vx, vy")
        offsets = f"static const int offsets[] = {{{', '.join(map(str, neighbor_offsets(config)))}}};"
        # Without pooling, the trainer knows where a failed robot stands, and gives it no velocity.
        first = "0" if is_message or inbox.is_pooled else f"{given} ? 0 : 2"
        return _Function(
            f"Takes another robot's {what}, and keeps it until the next from that sender. NULL says that the sender "
            "has failed. Returns false, and changes nothing, for a sender outside the team or a number that is not "
            "finite.",
            f"bool $_{function}($_state *state, int sender, const float *{given})",
            [
                *([offsets] if is_message and config.neighbors else []),
                "if (sender < 0 || sender >= state->robots) return false;",
                f"if ({given} && !all_finite({given}, {width})) return false;",
                f"for (int slot = 0; slot < {inbox.slots}; slot++)",
                f"    if ({inbox.is_senders_slot})",
                f"        for (int i = {first}; i < {width}; i++)",
                f"            state->{inbox.name}[{width} * slot + i] = {given} ? {given}[i] : {inbox.silence};",
                "return true;",
            ],
        )

    def _speak_function(self, speak: Lowered) -> _Function:
        result = speak.outputs["message"].pointer
        return _Function(
            "Gives this step's message, for the other robots' $_hear. Call it before $_act, with the same "
            "observation. Returns false, and changes nothing, if a reading or the message is not finite.",
            "bool $_speak($_state *state, const float observation[@_OBSERVATION_SIZE],\n"
            "    float message[@_MESSAGE_SIZE])",
            [
                *self._computation(speak),
                f"if (!$_hear(state, state->robot, {result})) return false;",
                f"for (int i = 0; i < @_MESSAGE_SIZE; i++) message[i] = {_entry(result)};",
                "return true;",
            ],
        )

    def _act_function(self) -> _Function:
        robot, outputs = self._robot, self._act.outputs
        action_type, cast = ("int32_t", "(int32_t)") if self._has_integer_actions else ("float", "")
        targets = {"action": "action", "prediction": "state->prediction", "next_state": "state->memory"}
        results = [(targets[name], entry.pointer, entry.layout.numel()) for name, entry in outputs.items()]
        has_mask = "action_mask" in robot.inputs
        lines = self._computation(self._act)
        if has_mask and not any(re.search(r"\baction_mask\b", line) for line in lines):
            lines.append("(void)action_mask;")
        lines += [f"if (!all_finite({result}, {size})) return false;" for _, result, size in results]
        for target, result, size in results:
            lines.append(
                f"for (int i = 0; i < {size}; i++) {target}[i] = {cast * (target == 'action')}{_entry(result)};"
            )
        readings = "raw readings, to which it applies the sensor mask" if robot.sensor_mask else "its observation"
        return _Function(
            f"Gives the robot's action in the task's units, from {readings}. Call it once a step. Returns false, and "
            "changes nothing, if a reading or a result is not finite.",
            "bool $_act($_state *state, const float observation[@_OBSERVATION_SIZE],\n    "
            + "const bool action_mask[@_ACTION_COUNT], " * has_mask
            + f"{action_type} action[@_ACTION_SIZE])",
            [*lines, "return true;"],
        )

    def _computation(self, graph: Lowered) -> list[str]:
        code = "\n".join(line for line in graph.lines if not line.startswith("/*"))
        members = [name for name in ("heard", "others", "memory", "prediction") if re.search(rf"\b{name}\b", code)]
        return [
            "float *const scratch = state->scratch;",
            *(f"const float *const {name} = state->{name};" for name in members),
            "if (!all_finite(observation, @_OBSERVATION_SIZE)) return false;",
            *graph.lines,
            "",
        ]


def _entry(pointer: str) -> str:
    array, _, offset = pointer.partition(" + ")
    return f"{array}[i + {offset}]" if offset else f"{array}[i]"


def _comment(text: str) -> str:
    return "/* " + "\n * ".join(textwrap.wrap(text, 104)) + " */\n"


def _task_comment(task: Mapping[str, Any]) -> str:
    """As JSON, with escapes for the characters that could end the comment or form a trigraph."""
    text = re.sub(r"[*?]", lambda found: f"\\u{ord(found[0]):04x}", json.dumps(dict(task)))
    return f"/* The task: {text} */\n\n" if task else ""
