#include <cstdlib>
#include <stdexcept>
#include <string>

#include "kernels.h"

#if defined(MOBE_ARM) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace mobe::cpu {
namespace {

#if defined(MOBE_ARM) && defined(__linux__)
bool has_dot_products() { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
#elif defined(MOBE_ARM) && defined(__APPLE__)
bool has_dot_products() { return true; }
#elif defined(MOBE_ARM)
bool has_dot_products() { return false; }
#endif

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

const InstructionSet* choose_instructions(const std::string& wanted) {
  const struct {
    const char* name;
    const InstructionSet* set;
    bool supported;
  } best_first[] = {
#ifdef MOBE_X86
      {"avx512", &kAvx512,
       __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq")},
      // Every processor with these two has F16C as well.
      {"avx2", &kAvx2, __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")},
#endif
#ifdef MOBE_ARM
      {"neon", &kNeon, has_dot_products()},
#endif
      {"portable", &kPortable, true},
  };
  std::string available;
  for (const auto& [name, set, supported] : best_first) {
    if (!supported) continue;
    if (wanted.empty() || wanted == name) return set;
    available += (available.empty() ? "" : ", ") + std::string(name);
  }
  throw std::invalid_argument("MOBE_ISA is " + wanted + ", but this processor has " + available);
}

PoolWay choose_pool_way(const std::string& wanted) {
  if (wanted.empty()) return PoolWay::kAutomatic;
  if (wanted == "shared") return PoolWay::kShared;
  if (wanted == "gathered") return PoolWay::kGathered;
  throw std::invalid_argument("MOBE_POOL must be shared or gathered, not " + wanted);
}

}  // namespace

Settings settings_from_environment() {
  return {choose_instructions(variable("MOBE_ISA")), choose_pool_way(variable("MOBE_POOL"))};
}

}  // namespace mobe::cpu
