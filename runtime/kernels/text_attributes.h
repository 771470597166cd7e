// An operator and its attributes, given as text.
#pragma once

#include <map>
#include <stdexcept>

#include "operators.h"

namespace mobe {

class TextAttributes final : public Attributes {
 public:
  Compute prepare(const std::string& name) const {
    for (const Operator& kind : operators()) {
      if (kind.name == name) return kind.prepare(*this);
    }
    throw std::invalid_argument("there is no such operator");
  }

  std::map<std::string, std::string> values;

 private:
  std::string text(const char* name) const override {
    return values.contains(name) ? values.at(name) : "";
  }

  std::optional<int64_t> find_integer(const char* name) const override {
    if (!values.contains(name)) return {};
    return std::stoll(values.at(name));
  }

  std::optional<float> find_real(const char* name) const override {
    if (!values.contains(name)) return {};
    return std::stof(values.at(name));
  }
};

}  // namespace mobe
