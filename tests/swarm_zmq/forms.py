"""The protocol's messages, packed with `struct` alone, as a reference that is independent of the codec."""

import struct
from dataclasses import dataclass

END = b"\x01\x01\x00"


@dataclass(frozen=True)
class Form:
    robots: int = 4
    obstacles: int = 0
    observed: int = 31
    gate: int = 0
    prisms: int | None = None

    def handshake(self) -> bytes:
        classic = struct.pack("<8f", self.robots, self.obstacles, self.observed, 3, 4, 1, self.gate, 15.338)
        return classic if self.prisms is None else classic + struct.pack("<f", self.prisms)

    def fields(self, tick: int = 0) -> dict[str, list]:
        """A state's values as nested lists, in the order sent. Floats differ by place, and float32 holds each."""

        def table(frame: int, rows: int, columns: int) -> list[list[float]]:
            return [[1000 * frame + 100 * row - column / 4 + tick for column in range(columns)] for row in range(rows)]

        fields = {
            "observations": table(0, self.robots, self.observed),
            "failures": [robot % 2 for robot in range(self.robots)],
            "rewards": table(-1, 1, self.robots)[0],
            "stats": table(2, self.robots, 4),
            "poses": table(3, self.robots, 6),
            "payload": table(4, 1, 7 if self.prisms is None else 9)[0],
        }
        if self.obstacles:
            fields["obstacles"] = table(5, self.obstacles, 2)
        elif self.gate:
            fields["gate"] = table(6, 1, 4)[0]
        return fields

    def state(self, done: int = 0, reached: int = 0, tick: int = 0) -> list[bytes]:
        arrays = [pack(values, "I" if name == "failures" else "f") for name, values in self.fields(tick).items()]
        return [struct.pack("3B", 0, done, reached), *arrays]

    def actions(self) -> list[list[float]]:
        return [[robot + 0.25, -0.5, robot % 2] for robot in range(self.robots)]


FORMS = {
    "classic": Form(),
    "classic-one-robot": Form(robots=1),
    "classic-obstacles": Form(obstacles=2),
    "classic-gate": Form(gate=1),
    "classic-obstacles-and-gate": Form(obstacles=3, gate=1),
    "prism": Form(prisms=2),
    "prism-none": Form(prisms=0),
    "prism-obstacles": Form(prisms=2, obstacles=4),
    "prism-gate": Form(prisms=2, gate=1),
    "khepera": Form(observed=15),
    "khepera-obstacles": Form(robots=3, observed=15, obstacles=1),
    "khepera-gate": Form(observed=15, gate=1),
}


def pack(values: list, code: str = "f") -> bytes:
    flat = [value for row in values for value in (row if isinstance(row, list) else [row])]
    return struct.pack(f"<{len(flat)}{code}", *flat)
