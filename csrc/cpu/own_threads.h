#pragma once

#include "cpu/pool.h"

namespace fsl {

// A `Fork` for a process without torch. Each calling thread has a team of its own, which ends when it does.
void fork_own_threads(void (*work)(void*), void* context, unsigned threads, unsigned flags);

}  // namespace fsl
