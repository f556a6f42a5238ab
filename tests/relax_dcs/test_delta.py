import numpy as np
import pytest

from relax_dcs.delta import apply_delta, encode_delta


@pytest.mark.parametrize(
    "changed", [[], [0], [4095], [254], [255], [256], [0, 255, 511, 1022, 1023], list(range(0, 4096, 2))]
)
def test_delta_restores_the_new_bytes_across_gaps_of_any_length(changed):
    old = np.random.default_rng(0).integers(256, size=8192, dtype=np.uint8)
    new = old.copy()
    new.view(np.uint16)[changed] ^= 0x8000
    changes, delta = encode_delta(old, new)
    apply_delta(old, changes, delta)
    assert np.array_equal(old, new)
    assert changes == len(changed)
    assert delta.size <= 3 * len(changed) + 4096 // 255


def test_delta_declines_when_the_whole_is_smaller():
    assert encode_delta(np.zeros(64, np.uint8), np.ones(64, np.uint8)) is None
