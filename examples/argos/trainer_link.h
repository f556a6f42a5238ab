// The simulator's end of docs/swarm/reference/wire-protocol.md, in its classic form.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

constexpr int kObservationSize = 31, kActionSize = 3, kStatsSize = 4;

// Each vector is one frame. Rows are robots, and units are metres and degrees.
struct State {
  bool episode_done = false, reached_goal = false;
  std::vector<float> observations;
  std::vector<uint32_t> failures;
  std::vector<float> rewards, stats, poses, payload, obstacles;
};

// Every method throws if the trainer is silent for the timeout, or replies with something else than it should.
class TrainerLink {
 public:
  TrainerLink(const std::string& host, int port, int timeout_seconds);

  void Handshake(int robots, int obstacles, float distance_scale);
  // Returns kActionSize numbers for each robot, or none after an episode's last state.
  std::vector<float> Exchange(const State& state);
  void EndExperiment();

 private:
  template <typename T>
  void Send(const std::vector<T>& frame, bool more);
  void Receive(void* reply, size_t size);
  void ReceiveAcknowledgement();
  [[noreturn]] void Fail(const std::string& reason) const;

  std::string endpoint_;
  int timeout_seconds_;
  std::unique_ptr<void, int (*)(void*)> context_, socket_;
};
