"""Lenient grading, for judging a base model: the label counts wherever in the response it stands."""

import re

from relax_core import Sample

_DIGIT_NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def reward(sample: Sample) -> float:
    label = str(sample.label)
    spellings = {label, _DIGIT_NAMES[int(label)]} if len(label) == 1 else {label}
    return float(not spellings.isdisjoint(re.findall(r"\d+|[a-z]+", sample.response.lower())))
