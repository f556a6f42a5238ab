"""Which process hosts each name. It lives in Ray's key-value store, where every node can read it. Calls block."""

import json
from dataclasses import asdict, dataclass

from ray.experimental import internal_kv

_NAMESPACE = b"relax"


@dataclass(frozen=True)
class Address:
    application: str
    actor: str
    node: str
    pid: int
    born: float
    """When the process began. With `pid`, it tells the process from those of other machines and other times."""
    gpus: str
    """The ids of the GPUs that Ray gave the process, separated by commas."""


def publish(scope: str, name: str, address: Address) -> None:
    internal_kv._internal_kv_put(f"{scope}/{name}", json.dumps(asdict(address)), namespace=_NAMESPACE)


def find(scope: str, name: str) -> Address | None:
    entry = internal_kv._internal_kv_get(f"{scope}/{name}", namespace=_NAMESPACE)
    return Address(**json.loads(entry)) if entry else None


def withdraw(scope: str, name: str) -> Address | None:
    """Of several callers at once, one gets the address."""
    address = find(scope, name)
    return address if internal_kv._internal_kv_del(f"{scope}/{name}", namespace=_NAMESPACE) else None


def forget_all(session: str) -> None:
    internal_kv._internal_kv_del(session, del_by_prefix=True, namespace=_NAMESPACE)
