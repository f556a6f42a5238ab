"""Reads and writes a VMAS scenario's state, which it keeps in tensors on any of its objects."""

from collections import deque
from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any

import numpy as np
import torch

from gsp_agents.environment import Array

_SCRATCH = frozenset({"forces_dict", "torques_dict", "entity_index_map"})  # The world rebuilds these at each step.


class ScenarioTensors:
    """Each tensor is named by its path from the scenario, which is the same in every copy of that scenario."""

    def __init__(self, scenario: Any) -> None:
        self._scenario = scenario
        self._holders = dict(self._walk())

    def read(self) -> dict[str, Array]:
        """Copies of all the tensors. It searches anew, because a scenario may add some at any step."""
        self._holders = dict(self._walk())
        return {
            f"{path}/{key}": value.numpy().copy()
            for path, holder in self._holders.items()
            for key, value in _items(holder)
            if isinstance(value, torch.Tensor)
        }

    def write(self, arrays: Mapping[str, Array]) -> None:
        self._holders = dict(self._walk())
        for name, array in arrays.items():
            holder, key = self._place(name)
            holder[key] = torch.from_numpy(array.copy())

    def write_worlds(self, worlds: Array, arrays: Mapping[str, Array], rows: Array | slice) -> None:
        """Gives `worlds` those rows of the arrays. For speed, it does not search for new holders."""
        for name, array in arrays.items():
            holder, key = self._place(name)
            # Not in place, because two attributes may share memory. NumPy indexes several times faster than torch.
            changed = holder[key].numpy().copy()
            changed[worlds] = array[rows]
            holder[key] = torch.from_numpy(changed)

    def _place(self, name: str) -> tuple[Any, Any]:
        path, _, key = name.rpartition("/")
        holder = self._holders[path]
        if isinstance(holder, list):
            return holder, int(key)
        if key in holder:
            return holder, key
        return holder, next((each for each in holder if _label(each) == key), key)

    def _walk(self) -> Iterator[tuple[str, Any]]:
        """Each list, dict and object's attribute dict. Entities come first, as references to them may change."""
        entities = [(f"entity{index}", entity) for index, entity in enumerate(self._scenario.world.entities)]
        queue, seen = deque([*entities, ("scenario", self._scenario)]), set[int]()
        while queue:
            path, value = queue.popleft()
            holder = value if isinstance(value, list | dict) else getattr(value, "__dict__", None)
            if holder is None or id(holder) in seen or isinstance(value, torch.Tensor | Enum) or callable(value):
                continue
            seen.add(id(holder))
            yield path, holder
            queue.extend((f"{path}/{key}", part) for key, part in _items(holder) if key not in _SCRATCH)


def per_world(arrays: Mapping[str, Array], worlds: int) -> dict[str, Array]:
    """The arrays that have a row for each world."""
    return {name: array for name, array in arrays.items() if np.shape(array)[:1] == (worlds,)}


def _items(holder: list[Any] | dict[Any, Any]) -> Iterator[tuple[str, Any]]:
    return ((_label(key), value) for key, value in (enumerate(holder) if isinstance(holder, list) else holder.items()))


def _label(key: Any) -> str:
    """Some scenarios use agents as keys."""
    return str(getattr(key, "name", key))
