from released.surface import absent_from_docs, in_code, listed, must_be_listed

REFRESH = "python tests/released/surface.py"


def test_surface_lists_nothing_that_the_code_lacks():
    missing = set(listed().values()) - set(in_code().values())
    assert missing == set(), f"Programs rely on these. A line may only gain options or choices. Then run: {REFRESH}"


def test_surface_lists_nothing_that_the_docs_lack():
    assert absent_from_docs(listed()) == set()


def test_surface_lists_every_flag_and_route_and_what_the_docs_import():
    assert must_be_listed(in_code()) - listed().keys() == set(), f"If these are to stay for good, run: {REFRESH}"
