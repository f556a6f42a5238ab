"""The geometry of a payload that is a polygon. Corners are complex numbers, anticlockwise around its centre at 0."""

import math
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Corners: TypeAlias = NDArray[np.complex128]

NAMED = {
    "prism": [(0.75, -0.4), (0.75, 0.3), (0.3, 0.3), (0.3, 0.55), (-0.35, 0.55), (-0.35, -0.4)],
    "wedge": [(0.9, 0.0), (-0.35, 0.6), (-0.35, -0.45)],
    "bar": [(1.5, -0.15), (1.5, 0.15), (-1.5, 0.15), (-1.5, -0.15)],
    "tee": [
        *[(1.65, -0.15), (1.65, 0.15), (0.15, 0.15), (0.15, 0.9)],
        *[(-0.15, 0.9), (-0.15, -0.9), (0.15, -0.9), (0.15, -0.15)],
    ],
}

RANDOM_CORNERS = 6
RANDOM_RADII = (0.4, 0.8)
# A corner's angle deviates by up to a quarter of the even spacing, so no edge spans more than a right angle.
RANDOM_INRADIUS = RANDOM_RADII[0] * math.cos(math.pi / 4)


def corners_of(points: object) -> Corners:
    """Converts (x, y) pairs in either winding order. Raises ValueError unless they circle the centre once."""
    corners: Corners = np.asarray(points, np.float64) @ np.array([1, 1j])
    sweeps = np.roll(corners, -1) * corners.conj()
    one_way = (sweeps.imag > 0).all() or (sweeps.imag < 0).all()
    if not one_way or round(abs(np.angle(sweeps).sum()) / math.tau) != 1:
        raise ValueError("the corners should go once around (0, 0), in order and each named once")
    return corners if sweeps[0].imag > 0 else corners[::-1]


def random_corners(random: np.random.Generator) -> Corners:
    turns = (np.arange(RANDOM_CORNERS) + random.uniform(-0.25, 0.25, RANDOM_CORNERS)) / RANDOM_CORNERS
    corners: Corners = random.uniform(*RANDOM_RADII, RANDOM_CORNERS) * np.exp(1j * math.tau * turns)
    return corners


def steepest_random_corners() -> Corners:
    """The extreme of `random_corners`: a nearest and a farthest corner with the least angle between them."""
    turns = (np.arange(RANDOM_CORNERS) + np.resize([0.25, -0.25], RANDOM_CORNERS)) / RANDOM_CORNERS
    corners: Corners = np.resize(RANDOM_RADII, RANDOM_CORNERS) * np.exp(1j * math.tau * turns)
    return corners


def nearest_points(corners: Corners, points: Corners) -> Corners:
    """For each point, the nearest point of the outline."""
    edges = np.roll(corners, -1) - corners
    on_edges = corners + ((points[:, None] - corners) / edges).real.clip(0, 1) * edges
    nearest: Corners = on_edges[np.arange(len(points)), np.abs(on_edges - points[:, None]).argmin(axis=1)]
    return nearest


def inradius(corners: Corners) -> float:
    """The distance from the centre to the nearest point of the outline."""
    return float(abs(nearest_points(corners, np.zeros(1, np.complex128))[0]))


def centroid_and_gyration(corners: Corners) -> tuple[complex, float]:
    """A uniform plate's centre of mass, and its moment of inertia per kilogram about that centre."""
    a, b = corners, np.roll(corners, -1)
    areas = (a.conj() * b).imag
    centroid = complex(np.average((a + b) / 3, weights=areas))
    about_centre = np.average((np.abs(a) ** 2 + (a.conj() * b).real + np.abs(b) ** 2) / 6, weights=areas)
    return centroid, float(about_centre) - abs(centroid) ** 2


def least_width(centres: Corners, radii: NDArray[np.float64]) -> float:
    """The narrowest strip that holds all these discs, among directions a quarter of a degree apart."""
    across = (centres * np.exp(1j * np.linspace(0, math.pi, 720, endpoint=False))[:, None]).real
    return float(((across + radii).max(axis=1) - (across - radii).min(axis=1)).min())


def ring_directions(robots: int) -> Corners:
    """From the centre to each robot."""
    directions: Corners = np.exp(1j * math.tau * np.arange(robots) / robots)
    return directions


def grip_distances(corners: Corners, directions: Corners, gap: float) -> NDArray[np.float64]:
    """Along each direction from the centre, the distance of the outermost point that is `gap` from the outline."""
    a = corners / directions[:, None]  # Rotated so that each direction is the x axis.
    edges = np.roll(a, -1, axis=1) - a
    with np.errstate(invalid="ignore", divide="ignore"):
        at_corner = a.real + np.sqrt(gap**2 - a.imag**2)
        moved_out = a - 1j * gap * edges / np.abs(edges)
        along = -moved_out.imag / edges.imag
        at_edge = np.where((along >= 0) & (along <= 1), moved_out.real + along * edges.real, np.nan)
    distances: NDArray[np.float64] = np.nanmax(np.hstack([at_corner, at_edge]), axis=1)
    return distances
