import runpy
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "packages" / "swarm-sim" / "example.py"


def test_example_delivers_every_payload(capsys):
    runpy.run_path(str(EXAMPLE))
    assert capsys.readouterr().out.startswith("100 of 100 payloads arrived")
