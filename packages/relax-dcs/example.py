"""One process fits a line and publishes its weights. Another serves them."""

import multiprocessing
from collections.abc import Iterable

import torch

from relax_dcs import Address, Coordinator, Receiver, Sender

VERSIONS = 4


def train(address: Address) -> None:
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    x = torch.linspace(-1, 1, 32)[:, None]
    with Sender(address) as sender:
        sender.wait_for_receivers(1, timeout=120)
        for version in range(1, VERSIONS + 1):
            for _ in range(25):
                optimizer.zero_grad()
                (model(x) - (3 * x + 1)).square().mean().backward()
                optimizer.step()
            sender.publish(version, model.state_dict())


def serve(address: Address) -> None:
    model = torch.nn.Linear(1, 1)

    def apply(version: int, named_tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        model.load_state_dict(dict(named_tensors))
        print(f"version {version} serves y = {model.weight.item():.2f} x + {model.bias.item():.2f}")

    with Receiver(address, "server", apply) as receiver:
        receiver.wait_for(VERSIONS, timeout=120)


if __name__ == "__main__":
    with Coordinator() as coordinator:
        server = multiprocessing.get_context("spawn").Process(target=serve, args=(coordinator.address,))
        server.start()
        train(coordinator.address)
        server.join()
    raise SystemExit(server.exitcode)
