#include "trainer_link.h"

#include <zmq.h>

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <stdexcept>

TrainerLink::TrainerLink(const std::string& host, int port, int timeout_seconds)
    : endpoint_("tcp://" + host + ":" + std::to_string(port)),
      timeout_seconds_(timeout_seconds),
      context_(zmq_ctx_new(), zmq_ctx_term),
      socket_(zmq_socket(context_.get(), ZMQ_REQ), zmq_close) {
  // The linger gives the last frame time to leave, and still lets ARGoS exit if the trainer has gone.
  const int timeout_ms = 1000 * timeout_seconds, linger_ms = 1000;
  zmq_setsockopt(socket_.get(), ZMQ_RCVTIMEO, &timeout_ms, sizeof timeout_ms);
  zmq_setsockopt(socket_.get(), ZMQ_LINGER, &linger_ms, sizeof linger_ms);
  if (zmq_connect(socket_.get(), endpoint_.c_str()) != 0) Fail(zmq_strerror(errno));
}

void TrainerLink::Handshake(int robots, int obstacles, float distance_scale) {
  const float alphabet_size = 1, has_gate = 0;
  Send<float>({float(robots), float(obstacles), kObservationSize, kActionSize, kStatsSize, alphabet_size, has_gate,
               distance_scale},
              false);
  ReceiveAcknowledgement();
}

std::vector<float> TrainerLink::Exchange(const State& state) {
  Send<uint8_t>({0, state.episode_done, state.reached_goal}, true);
  Send(state.observations, true);
  Send(state.failures, true);
  Send(state.rewards, true);
  Send(state.stats, true);
  Send(state.poses, true);
  Send(state.payload, !state.obstacles.empty());
  if (!state.obstacles.empty()) Send(state.obstacles, false);
  if (state.episode_done) {
    ReceiveAcknowledgement();
    return {};
  }
  std::vector<float> actions(state.rewards.size() * kActionSize);
  Receive(actions.data(), actions.size() * sizeof(float));
  if (!std::all_of(actions.begin(), actions.end(), [](float value) { return std::isfinite(value); })) {
    Fail("the actions are not finite");
  }
  return actions;
}

void TrainerLink::EndExperiment() { Send<uint8_t>({1, 1, 0}, false); }

template <typename T>
void TrainerLink::Send(const std::vector<T>& frame, bool more) {
  if (zmq_send(socket_.get(), frame.data(), frame.size() * sizeof(T), more ? ZMQ_SNDMORE : 0) < 0) {
    Fail(zmq_strerror(errno));
  }
}

void TrainerLink::Receive(void* reply, size_t size) {
  int received;
  do {
    received = zmq_recv(socket_.get(), reply, size, 0);
  } while (received < 0 && errno == EINTR);
  if (received < 0) {
    Fail(errno == EAGAIN ? "no reply from the trainer for " + std::to_string(timeout_seconds_) + " s (timeout)"
                         : zmq_strerror(errno));
  }
  if (size_t(received) != size) {
    Fail("the reply has " + std::to_string(received) + " bytes, expected " + std::to_string(size));
  }
}

void TrainerLink::ReceiveAcknowledgement() {
  char ok[2];
  Receive(ok, sizeof ok);
}

void TrainerLink::Fail(const std::string& reason) const { throw std::runtime_error(endpoint_ + ": " + reason); }
