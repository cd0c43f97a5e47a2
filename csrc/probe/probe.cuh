#pragma once

#include "common/launch.cuh"

namespace vlfast::probe {

// Launches a kernel that does nothing. It throws if this build does not suit the driver or card.
void run(Stream stream);

}  // namespace vlfast::probe
