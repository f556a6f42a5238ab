#include "footbot_controller.h"

#include <argos3/plugins/robots/foot-bot/control_interface/ci_footbot_turret_actuator.h>

#include <algorithm>

using namespace argos;

constexpr double kTopSpeed = 10;

void FootBotController::Init(TConfigurationNode&) {
  wheels_ = GetActuator<CCI_DifferentialSteeringActuator>("differential_steering");
  gripper_ = GetActuator<CCI_FootBotGripperActuator>("footbot_gripper");
  proximity_ = GetSensor<CCI_FootBotProximitySensor>("footbot_proximity");
  // A passive turret lets the base turn while the gripper holds on.
  GetActuator<CCI_FootBotTurretActuator>("footbot_turret")->SetPassiveMode();
  gripper_->LockPositive();
}

void FootBotController::Accelerate(double left, double right) {
  if (!has_let_go_) Drive(left_speed_ + left, right_speed_ + right);
}

void FootBotController::LetGo() {
  has_let_go_ = true;
  gripper_->Unlock();
  Drive(0, 0);
}

void FootBotController::Drive(double left, double right) {
  left_speed_ = std::clamp(left, -kTopSpeed, kTopSpeed);
  right_speed_ = std::clamp(right, -kTopSpeed, kTopSpeed);
  wheels_->SetLinearVelocity(left_speed_, right_speed_);
}

REGISTER_CONTROLLER(FootBotController, "transport_controller")
