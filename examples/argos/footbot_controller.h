// A foot-bot that grips what is in front of it, and then drives as the trainer tells it.
#pragma once

#include <argos3/core/control_interface/ci_controller.h>
#include <argos3/plugins/robots/foot-bot/control_interface/ci_footbot_gripper_actuator.h>
#include <argos3/plugins/robots/foot-bot/control_interface/ci_footbot_proximity_sensor.h>
#include <argos3/plugins/robots/generic/control_interface/ci_differential_steering_actuator.h>

class FootBotController : public argos::CCI_Controller {
 public:
  void Init(argos::TConfigurationNode& params) override;

  // Adds to the wheel speeds, in cm/s, from the next tick on. It does nothing once the robot has let go.
  void Accelerate(double left, double right);
  void LetGo();

  double left_speed() const { return left_speed_; }
  double right_speed() const { return right_speed_; }
  bool has_let_go() const { return has_let_go_; }
  const argos::CCI_FootBotProximitySensor::TReadings& proximity() const { return proximity_->GetReadings(); }

 private:
  void Drive(double left, double right);

  argos::CCI_DifferentialSteeringActuator* wheels_ = nullptr;
  argos::CCI_FootBotGripperActuator* gripper_ = nullptr;
  argos::CCI_FootBotProximitySensor* proximity_ = nullptr;
  double left_speed_ = 0, right_speed_ = 0;
  bool has_let_go_ = false;
};
