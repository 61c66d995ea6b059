// The node's attributes, in the form that every engine adapter converts them to.
#pragma once

#include <map>
#include <sstream>
#include <stdexcept>
#include <string>
#include <variant>
#include <vector>

namespace nmsfuse {

constexpr char kDomain[] = "nmsfuse";
constexpr char kOpType[] = "FusedNMS";

// A double holds every float32 and every integer that is in range.
using Attribute = std::variant<std::string, std::vector<double>>;
using Attributes = std::map<std::string, Attribute>;

enum class AttributeType { kText, kFloat, kInteger, kIntegers };

struct AttributeInfo {
  const char* name;
  AttributeType type;
};

// Every attribute that the node reads. Engines ask for them by name.
const std::vector<AttributeInfo>& known_attributes();

template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

}  // namespace nmsfuse
