// The kernels that the stand-in can launch. A new one needs its file and its name here.
#include "device.h"

#include "../capture.cu"
#include "../ownership.cu"
#include "../table.cu"

const std::vector<Kernel> KERNELS = {
    DESCRIBE(capture_step, Threads::Cooperating),
    DESCRIBE(ownership_mark, Threads::Cooperating),
    DESCRIBE(ownership_judge, Threads::Independent),
    DESCRIBE(ownership_blame, Threads::Independent),
    DESCRIBE(table_scatter, Threads::Independent),
};
