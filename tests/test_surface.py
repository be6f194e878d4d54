from importlib.resources import files

from surface import RELEASED, surface


def test_nothing_that_was_released_has_gone_or_changed():
    assert set(RELEASED.read_text().splitlines()) - set(surface()) == set()


def test_every_addition_is_meant():
    """If it is, and it is optional, run tests/surface.py."""
    assert set(surface()) - set(RELEASED.read_text().splitlines()) == set()


def test_the_package_says_that_it_is_typed():
    assert (files("hotlap") / "py.typed").is_file()
