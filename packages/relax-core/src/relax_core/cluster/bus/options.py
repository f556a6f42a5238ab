"""`--bus-options` as TransferQueue's config. It is checked without importing TransferQueue, which takes seconds."""

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from relax_core.errors import InputError, suggest

_MOST_UNITS = 1024


def queue_config(storage: str, options: Mapping[str, Any], *, units: int) -> Any:
    """`units` is the default number of SimpleStorage's."""
    ours_by_storage: dict[str, dict[str, Any]] = {
        "SimpleStorage": {"num_data_storage_units": units},
        # TransferQueue's own default kills every mooncake_master on the machine, other jobs' included.
        "MooncakeStore": {"auto_init": False},
    }
    defaults = _library_defaults()
    general = {key: value for key, value in options.items() if key in defaults}
    section = {**ours_by_storage.get(storage, {}), **{k: value for k, value in options.items() if k not in general}}
    ours = {"backend": {"storage_backend": storage, storage: section}}
    return OmegaConf.merge(OmegaConf.create({}, flags={"allow_objects": True}), defaults, ours, general)


def check_bus_options(storage: str, options: Mapping[str, Any]) -> None:
    """Refuse what TransferQueue would accept and never read."""
    backend = options.get("backend", {})
    if unused := sorted(options.keys() & {"controller", "metrics"}):
        raise InputError(f"bus_options: {unused[0]} cannot be set, as the run builds TransferQueue's controller.")
    if not isinstance(backend, dict) or backend.keys() - {storage} or not isinstance(backend.get(storage, {}), dict):
        raise InputError(f"bus_options: backend can hold only the settings of {storage}. See --bus-storage.")
    units = (dict(options) | backend.get(storage, {})).get("num_data_storage_units", 1)
    if type(units) is not int or not 1 <= units <= _MOST_UNITS:
        raise InputError(f"bus_options: num_data_storage_units must be from 1 to {_MOST_UNITS}, not {units!r}.")
    if storage in ("SimpleStorage", "RayStore"):  # The other stores read keys that their defaults do not list.
        known = [key for key in _library_defaults().backend[storage] or () if key != "zmq_info"]
        for key in (*options, *backend.get(storage, ())):
            if key != "backend" and key not in known:
                advice = suggest(key, known) if known else "It has none."
                raise InputError(f"bus_options: {storage} has no setting '{key}'. {advice}")


def _library_defaults() -> Any:
    spec = find_spec("transfer_queue")
    assert spec is not None
    assert spec.origin is not None
    return OmegaConf.load(Path(spec.origin).with_name("config.yaml"))
