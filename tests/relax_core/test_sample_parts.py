from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest

from relax_core import Group, Media, Prompt, Sample
from relax_core.sample_parts import WHOLE, pack, pack_field, unpack, with_parts

pytest.importorskip("ray")

PIXELS = np.random.default_rng(0).random(50_000, dtype=np.float32)


def group_with_an_image():
    """Each sample has its own copy, as when an environment shows them all the same picture."""
    samples = []
    for index in range(4):
        image = Media(kind="image", digest="cat", positions=np.arange(2), inputs={"x": PIXELS.copy()}, file=b"jpeg")
        sample = Sample.from_prompt(Prompt(tokens=[1, 2**40], text="hi", label=4, media=(image,)), trajectory_id=index)
        sample.append_sampled(range(100), -PIXELS[:100], [3] * 60 + [4] * 40, np.ones((102, 2, 2), np.int8))
        sample.reward, sample.response, sample.users_own = 0.5, "four", index
        samples.append(sample)
    return Group(7, samples, order=2)


def plain(group):
    return group.id, group.order, [vars(s) | {"media": list(map(vars, s.media))} for s in group.samples]


def test_parts_are_the_same_in_memory_and_between_processes():
    group = group_with_an_image()
    np.testing.assert_equal(plain(unpack(pack(group))), plain(group))
    for parts in (parts for count in range(len(WHOLE)) for parts in combinations(WHOLE, count)):
        np.testing.assert_equal(plain(unpack(pack(group, parts))), plain(with_parts(group, parts)))


def test_parts_hold_equal_media_once_and_keep_them_out_of_a_summary():
    sizes = {name: len(data) for name, data in pack(group_with_an_image()).items()}
    assert PIXELS.nbytes < sum(sizes.values()) < 1.1 * PIXELS.nbytes
    assert sizes["outline"] + sizes["text"] < 3000


@pytest.mark.parametrize(
    "values",
    [np.float32([0] * 50 + [1 / 3] * 52), np.full(102, np.nan, np.float32), PIXELS[:102], np.int8([0] * 101 + [-1])],
)
def test_field_comes_back_exactly(values):
    group = replace(found := group_with_an_image(), samples=found.samples[:1])
    (sample,) = unpack(pack(group, ()) | {"advantages": pack_field([values])}).samples
    np.testing.assert_array_equal(sample.advantages, values, strict=True)
    assert sample.advantages.flags.writeable
