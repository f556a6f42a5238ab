#include "settings.h"

#include <cctype>
#include <charconv>
#include <cstdlib>
#include <set>

using argos::CARGoSException;

namespace {

class Reader {
 public:
  explicit Reader(argos::TConfigurationNode& node) : node_(node) {}

  std::string Text(const std::string& name) {
    known_.insert(name);
    if (const char* value = std::getenv(Variable(name).c_str())) return value;
    std::string value;
    argos::GetNodeAttribute(node_, name, value);
    return value;
  }

  long long Integer(const std::string& name, long long least, long long most) {
    const std::string text = Text(name);
    long long value = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (error != std::errc() || end != text.data() + text.size() || value < least || value > most) {
      THROW_ARGOSEXCEPTION(name << " (" << Variable(name) << ") should be a whole number from " << least << " to "
                                << most << ", not \"" << text << "\"");
    }
    return value;
  }

  void RefuseUnread() {
    argos::TConfigurationAttributeIterator attribute;
    for (attribute = attribute.begin(&node_); attribute != attribute.end(); ++attribute) {
      if (!known_.count(attribute->Name())) THROW_ARGOSEXCEPTION(attribute->Name() << " is not a setting");
    }
  }

 private:
  static std::string Variable(std::string name) {
    for (char& letter : name) letter = std::toupper(letter);
    return "SWARM_" + name;
  }

  argos::TConfigurationNode& node_;
  std::set<std::string> known_;
};

}  // namespace

Settings ReadSettings(argos::TConfigurationNode& node) {
  Reader reader(node);
  Settings settings;
  settings.robots = reader.Integer("robots", 2, 64);
  settings.obstacles = reader.Integer("obstacles", 0, 12);
  settings.seed = reader.Integer("seed", 0, 4'294'967'295);
  settings.episodes = reader.Integer("episodes", 0, 1'000'000'000);
  settings.max_ticks = reader.Integer("max_ticks", 1, 1'000'000'000);
  settings.host = reader.Text("host");
  settings.port = reader.Integer("port", 1, 65'535);
  settings.timeout = reader.Integer("timeout", 1, 1'000'000);
  reader.RefuseUnread();
  return settings;
}
