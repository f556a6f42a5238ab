// Runs the episodes: sets each one up, sends the trainer a state after every tick, and hands out its actions.
#include <argos3/core/simulator/loop_functions.h>
#include <argos3/plugins/robots/foot-bot/simulator/footbot_entity.h>
#include <argos3/plugins/simulator/entities/cylinder_entity.h>
#include <argos3/plugins/simulator/entities/gripper_equipped_entity.h>
#include <argos3/plugins/simulator/entities/proximity_sensor_equipped_entity.h>

#include "footbot_controller.h"
#include "scenario.h"
#include "settings.h"
#include "trainer_link.h"

using namespace argos;

namespace {

constexpr double kPayloadMass = 100, kHeight = 0.25;
constexpr double kGripDistance = 0.091;  // From the payload's rim to a robot's centre: the gripper just touches.
constexpr double kSensorRange = 1, kWheelRadius = 0.029112741;
constexpr double kTickCost = 2, kStandstill = 1e-4;

struct Pose {
  Point position;
  double yaw;
};

Pose PoseOf(const CEmbodiedEntity& body) {
  const SAnchor& origin = body.GetOriginAnchor();
  CRadians yaw, pitch, roll;
  origin.Orientation.ToEulerAngles(yaw, pitch, roll);
  return {{origin.Position.GetX(), origin.Position.GetY()}, yaw.GetValue()};
}

CVector3 OnFloor(Point point) { return {point.real(), point.imag(), 0}; }
CQuaternion Facing(double yaw) { return {CRadians(yaw), CVector3::Z}; }
double Degrees(double radians) { return radians * 180 / kPi; }
double Bearing(Pose from, Point to) { return Degrees(std::arg((to - from.position) * std::polar(1.0, -from.yaw))); }

void Append(std::vector<float>& frame, std::initializer_list<double> values) {
  frame.insert(frame.end(), values.begin(), values.end());
}

void AppendPose(std::vector<float>& frame, Pose pose) {
  Append(frame, {pose.position.real(), pose.position.imag(), 0, 0, 0, Degrees(pose.yaw)});
}

FootBotController& ControllerOf(CFootBotEntity& robot) {
  return dynamic_cast<FootBotController&>(robot.GetControllableEntity().GetController());
}

}  // namespace

class TransportLoopFunctions : public CLoopFunctions {
 public:
  void Init(TConfigurationNode& node) override {
    settings_ = ReadSettings(GetNode(node, "settings"));
    Reset();
  }

  // A new handshake tells the trainer to drop the episode that was under way.
  void Reset() override {
    random_.seed(settings_.seed);
    episodes_ = successes_ = 0;
    trainer_ = std::make_unique<TrainerLink>(settings_.host, settings_.port, settings_.timeout);
    trainer_->Handshake(settings_.robots, settings_.obstacles, std::abs(kGoal - Point(-10, -5)));
    BeginEpisode();
  }

  // The robots grip during an episode's first tick, which the trainer does not see.
  void PostStep() override {
    if (ticks_ == 0) RequireGrips();
    const State state = Observe();
    const std::vector<float> actions = trainer_->Exchange(state);
    if (state.episode_done) return EndEpisode(state.reached_goal);
    for (size_t i = 0; i < robots_.size(); ++i) {
      const float* action = &actions[i * kActionSize];
      FootBotController& controller = ControllerOf(*robots_[i]);
      action[2] ? controller.LetGo() : controller.Accelerate(action[0], action[1]);
    }
    payload_before_ = PoseOf(payload_->GetEmbodiedEntity()).position;
    ++ticks_;
  }

  bool IsExperimentFinished() override { return settings_.episodes && episodes_ == settings_.episodes; }

  void Destroy() override { trainer_.reset(); }

 private:
  // New bodies carry nothing over from the last episode, such as a grip or a turret's angle.
  void BeginEpisode() {
    for (; !added_.empty(); added_.pop_back()) RemoveEntity(*added_.back());
    robots_.clear();
    scenario_ = DrawScenario(settings_.robots, settings_.obstacles, random_);
    const double radius = PayloadRadius(settings_.robots);
    payload_ = Add<CCylinderEntity>("payload", OnFloor(scenario_.start), Facing(scenario_.yaw), true, radius, kHeight,
                                    kPayloadMass);
    for (size_t i = 0; i < scenario_.obstacles.size(); ++i) {
      Add<CCylinderEntity>("obstacle" + std::to_string(i), OnFloor(scenario_.obstacles[i]), Facing(0), false,
                           kObstacleRadius, kHeight);
    }
    for (int i = 0; i < settings_.robots; ++i) {
      const double angle = scenario_.yaw + 2 * kPi * i / settings_.robots;
      const Point position = scenario_.start + std::polar(radius + kGripDistance, angle);
      robots_.push_back(
          Add<CFootBotEntity>("robot" + std::to_string(i), "transport", OnFloor(position), Facing(angle + kPi)));
      // A stock foot-bot senses only 0.1 m. The length of a sensor's direction is its range.
      for (auto* sensor : robots_.back()->GetProximitySensorEquippedEntity().GetSensors()) {
        sensor->Direction *= kSensorRange / sensor->Direction.Length();
      }
    }
    ticks_ = 0;
  }

  void EndEpisode(bool reached_goal) {
    ++episodes_;
    successes_ += reached_goal;
    if (!IsExperimentFinished()) return BeginEpisode();
    trainer_->EndExperiment();
    LOG << successes_ << " of " << episodes_ << " episodes reached the goal" << std::endl;
  }

  template <typename Entity, typename... Arguments>
  Entity* Add(Arguments... arguments) {
    auto* entity = new Entity(arguments...);  // The space owns it.
    AddEntity(*entity);
    added_.push_back(entity);
    return entity;
  }

  void RequireGrips() const {
    for (CFootBotEntity* robot : robots_) {
      if (!robot->GetGripperEquippedEntity().IsGripping()) THROW_ARGOSEXCEPTION(robot->GetId() << " did not grip");
    }
  }

  State Observe() const {
    const Pose payload = PoseOf(payload_->GetEmbodiedEntity());
    const Point to_goal = kGoal - payload.position, motion = payload.position - payload_before_;
    State state;
    state.reached_goal = std::abs(to_goal) < kGoalRadius;
    state.episode_done = state.reached_goal || ticks_ >= settings_.max_ticks;
    const double progress = std::abs(motion) < kStandstill ? 0 : std::cos(std::arg(motion) - std::arg(to_goal));
    // The trainer subtracts the proximity readings, once it has masked them.
    state.rewards.assign(robots_.size(), ticks_ == 0 || state.episode_done ? 0 : progress - kTickCost);
    AppendPose(state.payload, payload);
    Append(state.payload, {Degrees(std::arg(to_goal))});
    for (const Point centre : scenario_.obstacles) Append(state.obstacles, {centre.real(), centre.imag()});

    for (CFootBotEntity* robot : robots_) {
      const FootBotController& controller = ControllerOf(*robot);
      const Pose pose = PoseOf(robot->GetEmbodiedEntity());
      const double left = controller.left_speed(), right = controller.right_speed();
      Append(state.observations,
             {std::abs(kGoal - pose.position), Bearing(pose, kGoal), left, right,
              std::abs(payload.position - pose.position), Bearing(pose, payload.position), std::abs(to_goal)});
      for (const auto& reading : controller.proximity()) state.observations.push_back(reading.Value);
      state.failures.push_back(controller.has_let_go());
      const Point delta = kWheelRadius * (left + right) / 2 * std::polar(1.0, pose.yaw);
      Append(state.stats, {std::abs(pose.position - delta), Degrees(pose.yaw), delta.real(), delta.imag()});
      AppendPose(state.poses, pose);
    }
    return state;
  }

  Settings settings_;
  std::unique_ptr<TrainerLink> trainer_;
  std::mt19937_64 random_;
  long long episodes_ = 0, successes_ = 0, ticks_ = 0;
  Scenario scenario_;
  std::vector<CEntity*> added_;
  std::vector<CFootBotEntity*> robots_;
  CCylinderEntity* payload_ = nullptr;
  Point payload_before_;
};

REGISTER_LOOP_FUNCTIONS(TransportLoopFunctions, "transport_loop_functions")
