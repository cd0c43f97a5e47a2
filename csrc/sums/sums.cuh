// The last stage of a parameter's gradient, whose terms several blocks have summed in part.
#pragma once

#include <initializer_list>

#include "common/launch.cuh"

namespace vlfast {

// Adds float32 `partials` [count, targets, width], over its first axis, to up to three float32
// targets [width]. The order is fixed, where atomics would make training differ from run to run.
void add_partial_sums(Address partials, int count, int width,
                      std::initializer_list<Address> targets, Stream stream);

}  // namespace vlfast
