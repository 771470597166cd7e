// For platforms that Triton does not serve.
#include "driver.h"

constinit const std::span<const mobe::cuda::Image> mobe::cuda::kImages;
