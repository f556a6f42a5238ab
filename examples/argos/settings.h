// The attributes of <settings> in the arena file. SWARM_<NAME> in the environment overrides each.
#pragma once

#include <argos3/core/utility/configuration/argos_configuration.h>

#include <string>

struct Settings {
  int robots;
  int obstacles;
  long long seed;
  long long episodes;  // 0 is endless.
  long long max_ticks;
  std::string host;
  int port;
  int timeout;  // Seconds to wait for each of the trainer's replies.
};

// Throws for a setting that is missing, unknown or out of range.
Settings ReadSettings(argos::TConfigurationNode& node);
