#include "scenario.h"

#include <algorithm>
#include <stdexcept>

namespace {

constexpr double kRobotRadius = 0.085, kRobotClearance = 0.005;
constexpr double kSmallestRing = 0.6, kGripReach = 0.1;
constexpr int kLayoutAttempts = 20, kDrawsPerAttempt = 400;

// The standard library's distributions differ between compilers, and a seed should give the same starts everywhere.
double Uniform(std::mt19937_64& random, double low, double high) {
  return low + (high - low) * (random() >> 11) * 0x1p-53;
}

double RingRadius(int robots) {
  return std::max(kSmallestRing, (kRobotRadius + kRobotClearance / 2) / std::sin(kPi / robots));
}

bool Crosses(Point a, Point b, Point c, Point d) {
  const auto is_left = [](Point from, Point to, Point point) {
    return (std::conj(to - from) * (point - from)).imag() > 0;
  };
  return is_left(a, b, c) != is_left(a, b, d) && is_left(c, d, a) != is_left(c, d, b);
}

// Barriers too close for a disc of radius `reach` to pass between are linked. The way is shut if a loop of links
// crosses the line from the start to the goal an odd number of times.
bool HasWayThrough(Point start, double reach, const std::vector<Point>& obstacles) {
  const size_t walls = obstacles.size();
  // Each barrier's parent in a union-find forest, and the parity of the crossings on the way to that parent.
  std::vector<std::pair<size_t, bool>> parents;
  for (size_t barrier = 0; barrier <= walls; ++barrier) parents.emplace_back(barrier, false);
  const auto closes_odd_loop = [&](size_t a, size_t b, Point from, Point to) {
    bool odd = Crosses(start, kGoal, from, to);
    for (size_t* end : {&a, &b}) {
      for (; parents[*end].first != *end; *end = parents[*end].first) odd ^= parents[*end].second;
    }
    if (a != b) parents[a] = {b, odd};
    return a == b && odd;
  };
  for (size_t i = 0; i < walls; ++i) {
    const Point centre = obstacles[i];
    for (size_t j = 0; j < i; ++j) {
      const bool linked = std::abs(centre - obstacles[j]) <= 2 * (reach + kObstacleRadius);
      if (linked && closes_odd_loop(i, j, centre, obstacles[j])) return false;
    }
    const double x = centre.real(), y = centre.imag();
    for (const Point foot : {Point(-kHalfWidth, y), Point(x, -kHalfHeight), Point(x, kHalfHeight)}) {
      const bool linked = std::abs(centre - foot) <= 2 * reach + kObstacleRadius;
      if (linked && closes_odd_loop(i, walls, centre, foot)) return false;
    }
  }
  return true;
}

std::vector<Point> DrawObstacles(size_t count, Point start, double reach, std::mt19937_64& random) {
  for (int attempt = 0; attempt < kLayoutAttempts; ++attempt) {
    std::vector<Point> placed;
    for (int draw = 0; draw < kDrawsPerAttempt && placed.size() < count; ++draw) {
      const Point centre{Uniform(random, -5, 0), Uniform(random, -4.5, 4.5)};
      const auto overlaps = [&](Point other) { return std::abs(centre - other) <= 2 * kObstacleRadius; };
      if (std::abs(centre - start) <= reach + kObstacleRadius) continue;
      if (std::any_of(placed.begin(), placed.end(), overlaps)) continue;
      placed.push_back(centre);
      if (!HasWayThrough(start, reach, placed)) placed.pop_back();
    }
    if (placed.size() == count) return placed;
  }
  throw std::runtime_error("no layout leaves the swarm a way through: lower obstacles or robots");
}

}  // namespace

double PayloadRadius(int robots) { return RingRadius(robots) - kGripReach; }

Scenario DrawScenario(int robots, int obstacles, std::mt19937_64& random) {
  const double ring = RingRadius(robots), growth = ring - kSmallestRing;
  const Point start{Uniform(random, -9.1 + growth, -5.9), Uniform(random, growth - 4.1, 4.1 - growth)};
  const double yaw = Uniform(random, -kPi, kPi);
  return {start, yaw, DrawObstacles(obstacles, start, ring + kRobotRadius, random)};
}
