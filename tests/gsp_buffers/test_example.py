import runpy
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "packages" / "gsp-buffers" / "example.py"


def test_example_learns_the_way_and_its_value(capsys):
    runpy.run_path(str(EXAMPLE))
    moves, value = capsys.readouterr().out.splitlines()
    assert moves.endswith(": >>>>>>>>>")
    assert ": 1.00, " in value
