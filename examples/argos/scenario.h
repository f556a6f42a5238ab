// The task's sizes, in metres, and the random part of an episode. They follow docs/swarm/reference/simulator.md.
#pragma once

#include <complex>
#include <random>
#include <vector>

using Point = std::complex<double>;

constexpr double kPi = 3.14159265358979323846;
constexpr double kHalfWidth = 9.9, kHalfHeight = 4.9;
constexpr Point kGoal{4.5, 0};
constexpr double kGoalRadius = 2, kObstacleRadius = 0.5;

struct Scenario {
  Point start;
  double yaw;
  std::vector<Point> obstacles;
};

// 0.5 m, or more where the robots would not fit around that.
double PayloadRadius(int robots);

// The obstacles always leave the swarm a way to the goal.
Scenario DrawScenario(int robots, int obstacles, std::mt19937_64& random);
