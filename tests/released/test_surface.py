from released.surface import FILE, surface


def test_surface_is_as_promised():
    promised, found = set(FILE.read_text().splitlines()), set(surface())
    assert promised - found == set(), "Programs rely on these. A line may gain options or choices, and lose nothing."
    assert found - promised == set(), "If these are to stay for good, run: python tests/released/surface.py"
