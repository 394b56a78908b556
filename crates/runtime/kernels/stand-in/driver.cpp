// A libcuda for tests, which runs the kernels' source on the CPU.
//
// It is as unhelpful as CUDA's rules allow. Work stays queued until the host waits for it, new
// memory is full of junk, and each allocation is its own malloc, which AddressSanitizer can guard.
// It exports only what a CUDA 12.0 driver has, so a call to anything newer fails here too.
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "device.h"

namespace {

enum Status {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    INVALID_PTX = 218,
    ILLEGAL_STATE = 401,
    NOT_FOUND = 500,
    NOT_READY = 600,
    CAPTURE_UNSUPPORTED = 900,
    CAPTURE_ISOLATION = 905,
};

constexpr size_t MAX_ALLOCATION_BYTES = size_t(1) << 31;

using Work = std::function<void()>;
using Graph = std::vector<Work>;

struct Queue {
    std::deque<Work> work;
    size_t submitted = 0;
    std::unique_ptr<Graph> capture;

    size_t finished() const { return submitted - work.size(); }

    Status submit(Work next) {
        if (capture) {
            capture->push_back(std::move(next));
        } else {
            work.push_back(std::move(next));
            submitted++;
        }
        return SUCCESS;
    }

    void run_until(size_t position) {
        while (finished() < position) {
            work.front()();
            work.pop_front();
        }
    }
};

// Events outlive the streams that they were recorded on.
using Stream = std::shared_ptr<Queue>;

struct Event {
    Stream queue;
    size_t position = 0;
    bool queried = false;

    bool pending() const { return queue && queue->finished() < position; }
};

std::mutex mutex;
const Stream default_stream = std::make_shared<Queue>();
// The end of each pinned allocation, by its start.
std::map<const char*, const char*> pinned;
char primary_context;
thread_local void* current_context;
thread_local unsigned open_captures;
thread_local uint64_t host_waits;

const Stream& queue_of(Stream* stream) { return stream ? *stream : default_stream; }

Status host_wait(Queue& queue, size_t position) {
    if (open_captures) return CAPTURE_UNSUPPORTED;
    host_waits += queue.finished() < position;
    queue.run_until(position);
    return SUCCESS;
}

bool is_pinned(const void* host) {
    auto after = pinned.upper_bound((const char*)host);
    return after != pinned.begin() && host < (--after)->second;
}

Status allocate(void** memory, size_t bytes) {
    if (bytes == 0 || open_captures) return bytes ? CAPTURE_UNSUPPORTED : INVALID_VALUE;
    if (bytes > MAX_ALLOCATION_BYTES || !(*memory = malloc(bytes))) return OUT_OF_MEMORY;
    memset(*memory, 0xA5, bytes);
    return SUCCESS;
}

template <class T, class Value>
Status give(T* out, Value value) {
    *out = value;
    return SUCCESS;
}

template <class T>
Status destroy(T* handle) {
    delete handle;
    return SUCCESS;
}

}  // namespace

#define EXPORT extern "C" __attribute__((visibility("default")))
// Starts a call that needs a context.
#define ENTER                                   \
    const std::lock_guard<std::mutex> _(mutex); \
    if (!current_context) return INVALID_CONTEXT

// How often the calling thread has had to wait for the device. No real driver has this.
EXPORT uint64_t standInHostWaits() { return host_waits; }

EXPORT Status cuInit(unsigned) {
    const char* visible = getenv("CUDA_VISIBLE_DEVICES");
    return visible && !*visible ? NO_DEVICE : SUCCESS;
}

EXPORT Status cuGetErrorString(int status, const char** text) {
    static const std::map<int, const char*> texts = {{OUT_OF_MEMORY, "out of memory"},
                                                     {NO_DEVICE, "no device is visible"},
                                                     {INVALID_DEVICE, "no such device"}};
    return give(text, texts.count(status) ? texts.at(status) : "refused by the stand-in");
}

EXPORT Status cuDriverGetVersion(int* version) { return give(version, 12000); }
EXPORT Status cuDeviceGet(int* device, int ordinal) {
    return ordinal == 0 ? give(device, 0) : INVALID_DEVICE;
}

EXPORT Status cuDeviceGetName(char* name, int size, int) {
    snprintf(name, size, "stand-in driver (no GPU)");
    return SUCCESS;
}

EXPORT Status cuDeviceGetAttribute(int* value, int attribute, int) {
    // One multiprocessor; compute capability 8.0; memory pools are supported.
    static const std::map<int, int> known = {{16, 1}, {75, 8}, {76, 0}, {115, 1}};
    return known.count(attribute) ? give(value, known.at(attribute)) : INVALID_VALUE;
}

EXPORT Status cuDevicePrimaryCtxRetain(void** context, int) { return give(context, &primary_context); }
EXPORT Status cuDevicePrimaryCtxRelease_v2(int) { return SUCCESS; }
EXPORT Status cuCtxGetCurrent(void** context) { return give(context, current_context); }
EXPORT Status cuCtxSetCurrent(void* context) { return give(&current_context, context); }

EXPORT Status cuStreamCreate(Stream** stream, unsigned) {
    ENTER;
    return give(stream, new Stream(std::make_shared<Queue>()));
}

EXPORT Status cuStreamDestroy_v2(Stream* stream) {
    ENTER;
    (*stream)->run_until((*stream)->submitted);
    return destroy(stream);
}

EXPORT Status cuStreamSynchronize(Stream* stream) {
    ENTER;
    return host_wait(*queue_of(stream), queue_of(stream)->submitted);
}

EXPORT Status cuStreamWaitEvent(Stream* stream, Event* event, unsigned) {
    ENTER;
    if (queue_of(stream)->capture) return CAPTURE_ISOLATION;
    return queue_of(stream)->submit([awaited = *event] {
        if (awaited.pending()) awaited.queue->run_until(awaited.position);
    });
}

EXPORT Status cuStreamBeginCapture_v2(Stream* stream, int) {
    ENTER;
    if (!stream || (*stream)->capture) return CAPTURE_UNSUPPORTED;
    (*stream)->capture = std::make_unique<Graph>();
    open_captures++;
    return SUCCESS;
}

EXPORT Status cuStreamIsCapturing(Stream* stream, int* status) {
    ENTER;
    return give(status, queue_of(stream)->capture != nullptr);
}

EXPORT Status cuStreamEndCapture(Stream* stream, Graph** graph) {
    ENTER;
    if (!queue_of(stream)->capture) return ILLEGAL_STATE;
    open_captures--;
    return give(graph, (*stream)->capture.release());
}

EXPORT Status cuGraphInstantiateWithFlags(Graph** executable, Graph* graph, uint64_t) {
    return give(executable, new Graph(*graph));
}

EXPORT Status cuGraphLaunch(Graph* executable, Stream* stream) {
    ENTER;
    for (const Work& work : *executable) queue_of(stream)->submit(work);
    return SUCCESS;
}

EXPORT Status cuGraphDestroy(Graph* graph) { return destroy(graph); }
EXPORT Status cuGraphExecDestroy(Graph* executable) { return destroy(executable); }

EXPORT Status cuEventCreate(Event** event, unsigned) {
    ENTER;
    return give(event, new Event);
}

EXPORT Status cuEventDestroy_v2(Event* event) { return destroy(event); }

EXPORT Status cuEventRecord(Event* event, Stream* stream) {
    ENTER;
    // A real driver accepts this, and refuses any later query of the event.
    if (queue_of(stream)->capture) return CAPTURE_UNSUPPORTED;
    return give(event, Event{queue_of(stream), queue_of(stream)->submitted});
}

EXPORT Status cuEventSynchronize(Event* event) {
    ENTER;
    return host_wait(*(event->queue ? event->queue : default_stream), event->position);
}

// The first query finds the work unfinished. The second finds it done, so that polling ends.
EXPORT Status cuEventQuery(Event* event) {
    ENTER;
    if (open_captures) return CAPTURE_UNSUPPORTED;
    if (event->pending() && event->queried) event->queue->run_until(event->position);
    event->queried = true;
    return event->pending() ? NOT_READY : SUCCESS;
}

EXPORT Status cuMemAllocAsync(void** device, size_t bytes, Stream*) {
    ENTER;
    return allocate(device, bytes);
}

EXPORT Status cuMemFreeAsync(void* device, Stream* stream) {
    ENTER;
    if (queue_of(stream)->capture) return INVALID_VALUE;
    return queue_of(stream)->submit([=] { free(device); });
}

EXPORT Status cuMemHostAlloc(void** host, size_t bytes, unsigned) {
    ENTER;
    const Status status = allocate(host, bytes);
    if (status == SUCCESS) pinned[(char*)*host] = (char*)*host + bytes;
    return status;
}

EXPORT Status cuMemFreeHost(void* host) {
    ENTER;
    if (!pinned.erase((char*)host)) return INVALID_VALUE;
    // A real driver may wait for the device here, but does not promise to.
    host_waits++;
    free(host);
    return SUCCESS;
}

EXPORT Status cuMemsetD8Async(void* device, unsigned char value, size_t bytes, Stream* stream) {
    ENTER;
    return queue_of(stream)->submit([=] { memset(device, value, bytes); });
}

// A copy from or to pageable memory makes the host wait.
static Status copy(void* to, const void* from, size_t bytes, const void* host, Queue& queue) {
    if (bytes == 0) return SUCCESS;
    if (!is_pinned(host) && queue.capture) return CAPTURE_UNSUPPORTED;
    queue.submit([=] { memcpy(to, from, bytes); });
    return is_pinned(host) ? SUCCESS : host_wait(queue, queue.submitted);
}

EXPORT Status cuMemcpyHtoDAsync_v2(void* device, const void* host, size_t bytes, Stream* stream) {
    ENTER;
    return copy(device, host, bytes, host, *queue_of(stream));
}

EXPORT Status cuMemcpyDtoHAsync_v2(void* host, const void* device, size_t bytes, Stream* stream) {
    ENTER;
    return copy(host, device, bytes, host, *queue_of(stream));
}

EXPORT Status cuModuleLoadData(std::string** module, const char* ptx) {
    ENTER;
    return give(module, new std::string(ptx));
}

EXPORT Status cuModuleUnload(std::string* module) { return destroy(module); }

// The PTX is never run, but it must declare the kernel with arguments of the same size.
EXPORT Status cuModuleGetFunction(const Kernel** function, std::string* module, const char* name) {
    for (const Kernel& kernel : KERNELS) {
        if (strcmp(kernel.name, name) != 0) continue;
        const auto parameter = name + ("_param_0[" + std::to_string(kernel.args_bytes) + "]");
        return module->find(parameter) == std::string::npos ? INVALID_PTX : give(function, &kernel);
    }
    return NOT_FOUND;
}

EXPORT Status cuLaunchKernel(const Kernel* kernel, unsigned blocks, unsigned grid_y, unsigned grid_z,
                             unsigned threads, unsigned block_y, unsigned block_z,
                             unsigned shared_bytes, Stream* stream, void** parameters, void**) {
    ENTER;
    const bool flat = grid_y == 1 && grid_z == 1 && block_y == 1 && block_z == 1;
    if (!flat || blocks == 0 || threads == 0 || threads > 1024 || shared_bytes != 0) {
        return INVALID_VALUE;
    }
    const char* first = (const char*)parameters[0];
    const std::vector<char> args(first, first + kernel->args_bytes);
    return queue_of(stream)->submit([=] { run_grid(*kernel, args.data(), blocks, threads); });
}
