"""The parts of a group that a reader may do without, and their form between processes.

What is left with no part is the group's outline: its ids, rewards, masks and versions.
"""

import pickle
from collections.abc import Callable, Collection, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from relax_core.sample import Group, Media, Sample

Part = Literal["text", "tokens", "sampling", "media", "files"]
"""`sampling` is what only the policy replays. `media` are the model's inputs, and `files` what they were made from."""
WHOLE: tuple[Part, ...] = get_args(Part)
OUTLINE = "outline"

_ABSENT: dict[Part, dict[str, Callable[[], Any]]] = {
    "text": {"prompt": str, "messages": tuple, "response": str, "turns": list, "label": type(None), "metadata": dict},
    "tokens": {"tokens": lambda: np.empty(0, np.int64), "rollout_log_probs": lambda: np.empty(0, np.float32)},
    "sampling": {"routed_experts": type(None), "sampling_mask": type(None)},
}
_IN_PARTS = {name for names in _ABSENT.values() for name in names}


def with_parts(group: Group, parts: Collection[Part]) -> Group:
    """A copy that has only these parts. It shares its arrays with `group`."""
    samples = list(map(copy, group.samples))
    for sample in samples:
        for part in _ABSENT.keys() - parts:
            vars(sample).update({name: absent() for name, absent in _ABSENT[part].items()})
    if not ("media" in parts and "files" in parts):
        kept: dict[str, Any] = {} if "media" in parts else {"inputs": {}}
        _replace_media(samples, lambda item: replace(item, **kept, file=item.file if "files" in parts else b""))
    return replace(group, samples=samples)


def pack(group: Group, parts: Collection[Part] = WHOLE) -> dict[str, bytes]:
    """The outline and each of `parts`, by name. Equal media are stored once."""
    samples = group.samples
    media = {item.digest: item for sample in samples for item in sample.media}
    outlines = [
        {name: _compact(value) for name, value in vars(sample).items() if name not in _IN_PARTS}
        for sample in with_parts(group, ()).samples
    ]
    columns: dict[str, Any] = {
        OUTLINE: (group.id, group.order, outlines),
        "media": {digest: item.inputs for digest, item in media.items()},
        "files": {digest: item.file for digest, item in media.items()},
    }
    for part in _ABSENT.keys() & parts:
        columns[part] = [{name: _compact(getattr(sample, name)) for name in _ABSENT[part]} for sample in samples]
    return {name: _dumps(columns[name]) for name in (OUTLINE, *parts)}


def pack_field(values: Sequence[Any]) -> bytes:
    return _dumps(list(map(_compact, values)))


def unpack(packed: Mapping[str, bytes]) -> Group:
    """From the outline and any parts that `pack` made, and any fields that `pack_field` did."""
    columns = {name: pickle.loads(data) for name, data in packed.items()}
    (group_id, order, attributes), inputs, files = (
        columns.pop(OUTLINE),
        columns.pop("media", {}),
        columns.pop("files", {}),
    )
    for part, absent in _ABSENT.items():
        found = columns.pop(part, None) or [{name: make() for name, make in absent.items()} for _ in attributes]
        for own, more in zip(attributes, found, strict=True):
            own.update(more)
    for field, values in columns.items():
        for own, value in zip(attributes, values, strict=True):
            own[field] = value
    samples = [Sample.__new__(Sample) for _ in attributes]  # A user's code may have added attributes.
    for sample, own in zip(samples, attributes, strict=True):
        vars(sample).update(own)
    _replace_media(
        samples, lambda item: replace(item, inputs=inputs.get(item.digest, {}), file=files.get(item.digest, b""))
    )
    return Group(group_id, samples, order)


def _replace_media(samples: Sequence[Sample], change: Callable[[Media], Media]) -> None:
    """Samples that shared an item go on sharing it."""
    changed = {item: change(item) for item in {item for sample in samples for item in sample.media}}
    for sample in samples:
        sample.media = tuple(changed[item] for item in sample.media)


def _dumps(value: object) -> bytes:
    from ray import cloudpickle  # Labels and metadata may be of classes from a user's file.

    return bytes(cloudpickle.dumps(value))  # type: ignore[no-untyped-call]


@dataclass(frozen=True)
class _Call:
    """Is unpickled as the result of the call."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


def _compact(value: Any) -> Any:
    """Masks, versions and most advantages are a few runs of one value, and token ids fit 32 bits."""
    if not (isinstance(value, np.ndarray) and value.ndim == 1 and value.size and value.dtype.kind in "bif"):
        return value
    if len(changes := (value[1:] != value[:-1]).nonzero()[0]) < value.size // 8:
        ends = [*(changes + 1).tolist(), value.size]
        lengths = [end - start for start, end in pairwise([0, *ends])]
        return _Call(_from_runs, ([value.item(end - 1) for end in ends], lengths, value.dtype.str))
    if value.dtype == np.int64 and ((narrow := value.astype(np.int32)) == value).all():
        return _Call(np.asarray, (narrow, "int64"))
    return value


def _from_runs(values: list[Any], lengths: list[int], dtype: str) -> NDArray[Any]:
    return np.array(values, dtype).repeat(lengths)
