// One direction of attention as Python passes it. The CPU uses neither log_sum nor records.
#pragma once

#include <cstdint>
#include <tuple>
#include <utility>

#include "common/address.h"

namespace vlfast::attention {

using Rows = std::pair<Address, uint32_t>;  // the first element, and the stride in bytes

// work, query_tiles, key_tiles, query_rows, Q, K | V, out or its gradient, log_sum
using Inputs = std::tuple<Address, int, int, int, Rows, Rows, Rows, Address>;
// the gradients of Q and K | V, then records
using Gradients = std::tuple<Rows, Rows, Address>;

}  // namespace vlfast::attention
