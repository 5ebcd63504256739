// What runtime.cpp offers the rest of the stand-in.

#pragma once

#include <functional>

namespace stand_in {

void push(void* stream, std::function<void()> work);
int cube_cores();

}  // namespace stand_in
