"""A summary of what a robot hears, whose width does not depend on how many robots there are."""

import math

import torch
from torch import Tensor

STATISTICS = 4
RING_STATISTICS = STATISTICS + 3
_FAR = 1e30


def pooled(heard: Tensor, *, on_ring: bool = False) -> Tensor:
    """From [robots, senders, width] to [robots, statistics * width]. A sender that was not heard has NaN.

    The statistics are the mean, deviation, least and greatest. `on_ring`, the senders go around from the robot itself,
    and it adds its own values and the first Fourier coefficients, which say on which side the values are greater.
    """
    is_heard = ~heard[..., :1].isnan()
    values, weight = torch.where(is_heard, heard, 0), is_heard.float()
    count = weight.sum(dim=1, keepdim=True)
    share = weight / count.clamp(min=1)
    mean = (values * share).sum(dim=1)
    deviation = ((values - mean[:, None]).square() * share).sum(dim=1).sqrt()
    extremes = torch.where(is_heard, heard, _FAR).amin(dim=1), torch.where(is_heard, heard, -_FAR).amax(dim=1)
    statistics = [mean, deviation, *(torch.where(count[:, 0] > 0, extreme, 0) for extreme in extremes)]
    if on_ring:
        angle = math.tau * (share.cumsum(dim=1) - share)
        statistics += [values[:, 0], *((values * share * wave).sum(dim=1) for wave in (angle.cos(), angle.sin()))]
    return torch.cat(statistics, dim=1)
