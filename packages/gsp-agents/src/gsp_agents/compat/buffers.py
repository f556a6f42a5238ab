"""GSP-RL's three replay buffers, built on `gsp_buffers.ReplayBuffer`."""

from collections import defaultdict, deque
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

import gsp_buffers
from gsp_agents.environment import Array

_ATTENTION_ROWS = 10_000


class Transitions(NamedTuple):
    state: Array
    action: Array
    reward: Array
    next_state: Array
    done: Array


def _column(field: str) -> Any:
    """A property that copies one field out of every slot. The copy is read-only, since writes would be lost."""

    def read(buffer: "_Buffer") -> Array:
        filled: Array = getattr(buffer._take(np.arange(len(buffer._rows))), field)
        whole = np.zeros((buffer.mem_size, *filled.shape[1:]), filled.dtype)
        whole[: len(filled)] = filled
        whole.flags.writeable = False
        return whole

    return property(read)


class _Buffer:
    state_memory, new_state_memory = _column("state"), _column("next_state")
    action_memory, reward_memory, terminal_memory = _column("action"), _column("reward"), _column("done")

    def __init__(self, mem_size: int, num_observations: int, num_actions: int | None) -> None:
        self.mem_size, self.num_observations, self.num_actions = mem_size, num_observations, num_actions or 1
        self.action_type = "Discrete" if num_actions is None else "Continuous"
        self._clear()

    @property
    def mem_ctr(self) -> int:
        """Transitions stored so far, overwritten ones included. Setting it to 0 empties the buffer."""
        return self._stored

    @mem_ctr.setter
    def mem_ctr(self, count: int) -> None:
        if count != 0:
            raise ValueError("mem_ctr can only be set to 0; add rows with store_transition")
        self._clear()

    def _clear(self) -> None:
        action_size = None if self.action_type == "Discrete" else self.num_actions
        # With a gamma of 1, a row's discount is 0 if it was stored as done, and 1 if not.
        self._rows = gsp_buffers.ReplayBuffer(self.mem_size, self.num_observations, action_size, gamma=1.0)
        self._stored = 0

    def _checked(self, *values: ArrayLike) -> Transitions:
        state, action = (self.num_observations,), () if self.action_type == "Discrete" else (self.num_actions,)
        return Transitions(*map(_shaped, Transitions._fields, values, (state, action, (), state, ())))

    def _add(self, *steps: Transitions) -> None:
        state, action, reward, next_state, done = map(np.array, zip(*steps, strict=True))
        self._rows.add(state, action, reward, next_state, done, np.zeros_like(done))
        self._stored += len(steps)

    def _take(self, slots: Array) -> Transitions:
        batch = self._rows.take(slots.ravel())
        fields = batch.observation, batch.action, batch.reward, batch.next_observation, batch.discount == 0
        return Transitions(*(np.ascontiguousarray(field).reshape(slots.shape + field.shape[1:]) for field in fields))


class ReplayBuffer(_Buffer):
    """The last `max_size` transitions. `action_type` is 'Discrete' or 'Continuous'."""

    def __init__(self, max_size: int, num_observations: int, num_actions: int, action_type: str | None = None) -> None:
        if action_type not in ("Discrete", "Continuous"):
            raise ValueError(f"action_type must be 'Discrete' or 'Continuous', not {action_type!r}")
        super().__init__(max_size, num_observations, num_actions if action_type == "Continuous" else None)

    def store_transition(
        self, state: ArrayLike, action: ArrayLike, reward: ArrayLike, state_: ArrayLike, done: ArrayLike
    ) -> None:
        self._add(self._checked(state, action, reward, state_, done))

    def sample_buffer(self, batch_size: int) -> tuple[Array, ...]:
        """States, actions, rewards, next states and dones, without replacement."""
        return self._take(_sample_indices(len(self._rows), batch_size, "transitions", replace=False))


class _ChunkBuffer(_Buffer):
    """Stores chunks of `seq_len` consecutive steps, each from one robot and one episode."""

    def __init__(self, max_sequence: int, num_observations: int, num_actions: int, seq_len: int) -> None:
        if seq_len < 1:
            raise ValueError(f"seq_len must be 1 or more, not {seq_len}")
        super().__init__(max_sequence * seq_len, num_observations, num_actions)
        self.seq_len = seq_len
        self._recent: dict[Hashable, deque[Transitions]] = {}
        self._unstored: dict[Hashable, int] = defaultdict(int)

    @property
    def seq_mem_cntr(self) -> int:
        return self._unstored[0]

    def _extend(self, step: Transitions, robot: Hashable) -> None:
        recent = self._recent.setdefault(robot, deque(maxlen=self.seq_len))
        recent.append(step)
        self._unstored[robot] += 1
        # An episode's last chunk overlaps the one before, so that its end is not lost.
        if len(recent) == self.seq_len and (step.done or self._unstored[robot] == self.seq_len):
            self._add(*recent)
            self._unstored[robot] = 0
        if step.done:
            del self._recent[robot], self._unstored[robot]

    def _sample(self, batch_size: int, replace: bool) -> Transitions:
        chunks = _sample_indices(len(self._rows) // self.seq_len, batch_size, "whole sequences", replace=replace)
        return self._take_float64(chunks[:, None] * self.seq_len + np.arange(self.seq_len))

    def _newest(self) -> Transitions:
        if not self.mem_ctr:
            raise ValueError("the buffer holds no whole sequence yet")
        return self._take_float64(np.arange(self.mem_ctr - self.seq_len, self.mem_ctr) % self.mem_size)

    def _take_float64(self, slots: Array) -> Transitions:
        *numbers, done = self._take(slots)
        return Transitions._make([*(field.astype(np.float64) for field in numbers), done])


class SequenceReplayBuffer(_ChunkBuffer):
    """The last `max_sequence` chunks of transitions."""

    def store_transition(
        self, s: ArrayLike, a: ArrayLike, r: ArrayLike, s_: ArrayLike, d: ArrayLike, *, robot: Hashable = 0
    ) -> None:
        self._extend(self._checked(s, a, r, s_, d), robot)

    def sample_buffer(self, batch_size: int, replace: bool = True) -> tuple[Array, ...]:
        """States, actions, rewards, next states and dones, each [batch, seq_len, ...]."""
        return self._sample(batch_size, replace)

    def get_current_sequence(self) -> tuple[Array, ...]:
        """The newest chunk, in another order: states, next states, actions, rewards and dones."""
        chunk = self._newest()
        return chunk.state, chunk.next_state, chunk.action, chunk.reward, chunk.done


class AttentionSequenceReplayBuffer(_ChunkBuffer):
    """Chunks of states. A chunk's label is that of its last step."""

    label_memory = _column("reward")

    def __init__(self, num_observations: int, seq_len: int) -> None:
        super().__init__(_ATTENTION_ROWS // max(seq_len, 1), num_observations, 1, seq_len)

    def store_transition(self, s: ArrayLike, y: ArrayLike, *, done: ArrayLike = False, robot: Hashable = 0) -> None:
        self._extend(self._checked(s, 0, _shaped("label", y, ()), 0, done), robot)

    def sample_buffer(self, batch_size: int, replace: bool = True) -> tuple[Array, Array]:
        """States, [batch, seq_len, num_observations], and labels, [batch]."""
        chunks = self._sample(batch_size, replace)
        return chunks.state, chunks.reward[:, -1]

    def get_current_sequence(self) -> tuple[Array, Array]:
        """The newest chunk's states, and the label of each."""
        chunk = self._newest()
        return chunk.state, chunk.reward


def global_generator() -> np.random.Generator:
    """Draws from numpy's global stream, which GSP-RL programs seed. Its `choice` is faster than `np.random`'s."""
    return np.random.Generator(np.random.mtrand.get_bit_generator())


def _shaped(name: str, value: ArrayLike, shape: tuple[int, ...]) -> Array:
    """A finite float32 copy of `value`, reshaped to `shape`. A single number is broadcast."""
    array, result = np.asarray(value, np.float32), np.empty(shape, np.float32)
    if array.size not in (1, result.size):
        raise ValueError(f"the {name} should be {result.size} number(s), but has the shape {array.shape}")
    if not np.isfinite(array).all():
        raise ValueError(f"the {name} must be finite, not {array}")
    result.reshape(-1)[:] = array.ravel()
    return result


def _sample_indices(size: int, batch_size: int, what: str, *, replace: bool) -> Array:
    if size < (1 if replace else batch_size):
        raise ValueError(f"cannot sample {batch_size} from a buffer of {size} {what}")
    return global_generator().choice(size, batch_size, replace=replace)
