// Python passes a tensor as the integer address of its memory.
#pragma once

#include <cstdint>

namespace vlfast {

using Address = std::uintptr_t;  // 0 where a tensor is absent

template <class T>
T* pointer(Address address) {
  return reinterpret_cast<T*>(address);
}

}  // namespace vlfast
