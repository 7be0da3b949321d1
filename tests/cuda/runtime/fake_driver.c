/* A stand-in for libcuda, built against the real cuda.h. It runs nothing: it holds each call to the driver's
   rules, and records launches as JSON. It has two devices of compute capability 9.0 and 8.0, and
   two green contexts on the first. Stream GREEN_STREAM + g belongs to green context g. */
#include <cuda.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define GREEN_STREAM 0x1000
#define OK CUDA_SUCCESS
#define CHECK(condition, error) if (!(condition)) return CUDA_ERROR_##error
#define RECORD(...) (used += snprintf(record + used, sizeof record - used, __VA_ARGS__))

/* A function's name spells its parameters after an underscore: w is a word, h half of one, m a descriptor. */
struct CUfunc_st { char name[64]; CUcontext context; struct CUfunc_st *kernel; int shared[2], hopper_only; };
struct CUlib_st { int hopper_only, count; struct CUfunc_st kernels[8][5]; }; /* a kernel, and its function in each context */
struct CUctx_st { int device; };
struct CUevent_st { CUcontext context; uintptr_t stream; unsigned flags; };
struct map { uint64_t address, shape[5], strides[4]; uint32_t box[5]; uint8_t rank, type, swizzle; };

static struct CUctx_st contexts[4] = {{0}, {1}, {0}, {0}}; /* the last two are green */
static __thread CUstreamCaptureMode mode;
static __thread CUcontext stack[8];
static __thread int depth;
static char record[1 << 20];
static size_t used;
int encodings, launch_status, bytes_taken, taken_on, freed_on, zeroed_on, libraries, capturing, spoilt_captures;
int recording = 1, version = 13000, green_sizes[2] = {16, 32};
volatile int busy; /* while it is set, no stream finishes its work */
int events; /* those alive, less any that a thread may sleep on */
int racing; /* while `racing`, encoding is slow, and a launch of "_mww" must describe its own address and rows */

const char *take_launches(void) { record[used] = 0; used = 0; return record; }

CUcontext context_at(int number) { return &contexts[number]; }
static int is_green(CUcontext context) { return context >= contexts + 2; }
static int size_of(CUcontext context) { return is_green(context) ? green_sizes[context - contexts - 2] : 132; }

static CUcontext context_of(CUstream stream) {
    uintptr_t number = (uintptr_t)stream;
    if (number <= 2) return stack[depth];
    return number - GREEN_STREAM < 2 ? &contexts[2 + number - GREEN_STREAM] : &contexts[stack[depth]->device];
}

CUresult cuInit(unsigned flags) { return OK; }
CUresult cuDriverGetVersion(int *out) { *out = version; return OK; }
CUresult cuGetErrorName(CUresult error, const char **text) { *text = "FAKE_NAME"; return OK; }
CUresult cuGetErrorString(CUresult error, const char **text) { *text = "fake text"; return OK; }
CUresult cuDeviceGetCount(int *count) { *count = 2; return OK; }
CUresult cuDeviceGet(CUdevice *device, int number) { CHECK(number < 2, INVALID_DEVICE); *device = number; return OK; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { *context = &contexts[device]; return OK; }
CUresult cuCtxGetCurrent(CUcontext *context) { *context = stack[depth]; return OK; }
CUresult cuCtxSetCurrent(CUcontext context) { stack[depth] = context; return OK; }
CUresult cuCtxPushCurrent(CUcontext context) { stack[++depth] = context; return OK; }
CUresult cuCtxPopCurrent(CUcontext *context) { *context = stack[depth--]; return OK; }
CUresult cuCtxGetDevice(CUdevice *device) { CHECK(stack[depth], INVALID_CONTEXT); *device = stack[depth]->device; return OK; }
CUresult cuCtxFromGreenCtx(CUcontext *context, CUgreenCtx green) { *context = (CUcontext)((char *)green - 1); return OK; }
CUresult cuStreamGetCtx(CUstream stream, CUcontext *context) { *context = context_of(stream); return OK; }
CUresult cuStreamGetCtx_v2(CUstream stream, CUcontext *context, CUgreenCtx *green) {
    CHECK(version >= 12050, NOT_FOUND);
    CUcontext own = context_of(stream);
    *context = &contexts[own->device], *green = is_green(own) ? (CUgreenCtx)((char *)own + 1) : NULL;
    return OK;
}
CUresult cuGreenCtxGetDevResource(CUgreenCtx green, CUdevResource *resource, CUdevResourceType type) {
    CHECK(type == CU_DEV_RESOURCE_TYPE_SM, INVALID_VALUE);
    *resource = (CUdevResource){.type = type, .sm.smCount = size_of((CUcontext)((char *)green - 1))};
    return OK;
}
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    *status = capturing && (intptr_t)stream == capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
    return OK;
}
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *other) {
    CUstreamCaptureMode old = mode;
    mode = *other, *other = old;
    return OK;
}
CUresult cuMemAllocAsync(CUdeviceptr *memory, size_t size, CUstream stream) {
    CHECK(stack[depth], INVALID_CONTEXT);
    bytes_taken = size, taken_on = (intptr_t)stream, *memory = 4096;
    return OK;
}
CUresult cuMemFreeAsync(CUdeviceptr memory, CUstream stream) { freed_on = used && memory == 4096 ? (intptr_t)stream : -1; return OK; }
CUresult cuMemsetD8Async(CUdeviceptr memory, unsigned char byte, size_t size, CUstream stream) {
    if (memory != 4096) memset((void *)memory, byte, size);
    zeroed_on = (intptr_t)stream;
    return OK;
}
CUresult cuStreamSynchronize(CUstream stream) { spoilt_captures += capturing != 0; return OK; }

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    CHECK(stack[depth], INVALID_CONTEXT);
    *event = calloc(1, sizeof **event), (*event)->context = stack[depth], (*event)->flags = flags;
    if (!(flags & CU_EVENT_BLOCKING_SYNC)) events++;
    return OK;
}
CUresult cuEventDestroy(CUevent event) {
    if (!(event->flags & CU_EVENT_BLOCKING_SYNC)) events--;
    free(event);
    return OK;
}
CUresult cuEventSynchronize(CUevent event) {
    if (capturing && (mode != CU_STREAM_CAPTURE_MODE_RELAXED || event->stream == capturing)) spoilt_captures++;
    while (busy) usleep(1000);
    return OK;
}
CUresult cuEventRecord(CUevent event, CUstream stream) {
    CHECK(event->context == context_of(stream), INVALID_HANDLE);
    event->stream = (uintptr_t)stream;
    return OK;
}
/* A wait across the edge of a capture either ends it or draws a stream into it. */
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    spoilt_captures += capturing && ((uintptr_t)stream == capturing) != (event->stream == capturing);
    RECORD("{\"name\": \"wait\", \"stream\": %lu, \"for\": %lu}\n", (uintptr_t)stream, event->stream);
    return OK;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) {
    switch (which) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = 9 - device; return OK;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = 0; return OK;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = 132; return OK;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *value = 232448; return OK;
    default: return CUDA_ERROR_INVALID_VALUE;
    }
}

CUresult cuLibraryLoadData(CUlibrary *library, const void *image, CUjit_option *a, void **b, unsigned jit_options,
                           CUlibraryOption *c, void **d, unsigned options) {
    CHECK(!jit_options && !options, INVALID_VALUE);
    spoilt_captures += capturing && mode != CU_STREAM_CAPTURE_MODE_RELAXED;
    *library = calloc(1, sizeof **library);
    (*library)->hopper_only = !strcmp(image, "hopper only");
    libraries++;
    return OK;
}

CUresult cuLibraryUnload(CUlibrary library) {
    spoilt_captures += capturing != 0;
    free(library);
    libraries--;
    return OK;
}

CUresult cuLibraryGetKernel(CUkernel *kernel, CUlibrary library, const char *name) {
    int index = 0;
    while (index < library->count && strcmp(library->kernels[index]->name, name)) index++;
    CHECK(index < 8, OUT_OF_MEMORY);
    struct CUfunc_st *found = library->kernels[index];
    if (index == library->count) {
        *found = (struct CUfunc_st){.kernel = found, .shared = {48 << 10, 48 << 10}, .hopper_only = library->hopper_only};
        strncpy(found->name, name, 63);
        library->count++;
    }
    *kernel = (CUkernel)found;
    return OK;
}

CUresult cuKernelGetFunction(CUfunction *function, CUkernel handle) {
    struct CUfunc_st *kernel = (CUfunction)handle;
    CHECK(stack[depth], INVALID_CONTEXT);
    CHECK(stack[depth]->device == 0 || !kernel->hopper_only, NO_BINARY_FOR_GPU);
    *function = kernel + 1 + (stack[depth] - contexts);
    (*function)->context = stack[depth], (*function)->kernel = kernel;
    return OK;
}

CUresult cuKernelSetAttribute(CUfunction_attribute which, int value, CUkernel kernel, CUdevice device) {
    if (which == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) ((CUfunction)kernel)->shared[device] = value;
    else CHECK(which == CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, INVALID_VALUE);
    return OK;
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *count, CUfunction function, int threads, size_t shared) {
    *count = shared > function->kernel->shared[stack[depth]->device] ? 0 : 2;
    return OK;
}

CUresult cuOccupancyMaxActiveClusters(int *count, CUfunction function, const CUlaunchConfig *config) {
    CHECK(config->numAttrs == 1 && config->attrs->id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, INVALID_VALUE);
    CHECK(config->gridDimX % config->attrs->value.clusterDim.x == 0, INVALID_CLUSTER_SIZE);
    *count = 60;
    return OK;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap *out, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                const cuuint64_t *shape, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
    struct map map = {(uint64_t)address, .rank = rank, .type = type, .swizzle = swizzle};
    if (racing) usleep(100);
    CHECK((uintptr_t)out % 64 == 0 && address && map.address % 16 == 0 && strides && !interleave && !fill, INVALID_VALUE);
    CHECK(promotion == CU_TENSOR_MAP_L2_PROMOTION_L2_128B, INVALID_VALUE);
    for (unsigned axis = 0; axis < rank; axis++) {
        CHECK((map.shape[axis] = shape[axis]) && (map.box[axis] = box[axis]) && steps[axis] == 1, INVALID_VALUE);
        CHECK(!axis || (map.strides[axis - 1] = strides[axis - 1]) % 16 == 0, INVALID_VALUE);
    }
    memcpy(out, &map, sizeof map);
    encodings++;
    return OK;
}

static void record_map(const struct map *map) {
    const char *type = map->type == CU_TENSOR_MAP_DATA_TYPE_BFLOAT16 ? "bfloat16"
                     : map->type == CU_TENSOR_MAP_DATA_TYPE_FLOAT16  ? "float16"
                     : map->type == CU_TENSOR_MAP_DATA_TYPE_FLOAT32  ? "float32" : "other";
    RECORD("[\"%s\", %lu, %d", type, map->address, map->swizzle == CU_TENSOR_MAP_SWIZZLE_128B ? 128 : map->swizzle);
    for (int axis = 0; axis < map->rank; axis++)
        RECORD(", [%lu, %lu, %u]", map->shape[axis], axis ? map->strides[axis - 1] : 0, map->box[axis]);
    RECORD("]");
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction function, void **args, void **extra) {
    CUcontext context = context_of(c->hStream);
    CHECK(context && (!function->context || function->context == context), INVALID_CONTEXT);
    function = function->kernel;
    CHECK(c->gridDimX && c->gridDimY && c->gridDimZ && !extra, INVALID_VALUE);
    CHECK(c->sharedMemBytes <= function->shared[context->device], INVALID_VALUE);
    if (racing) {
        const struct map *map = args[0];
        CHECK(map->address == *(uint64_t *)args[1] && map->shape[1] == *(uint32_t *)args[2], ILLEGAL_ADDRESS);
        return OK;
    }
    if (launch_status || !recording) return launch_status;
    RECORD("{\"name\": \"%s\", \"device\": %d, \"stream\": %lu, \"shared\": %u, ", function->name,
           context->device, (uint64_t)c->hStream, c->sharedMemBytes);
    if (is_green(context)) RECORD("\"green\": %d, ", (int)(context - contexts - 2));
    RECORD("\"grid\": [%u, %u, %u], \"block\": [%u, %u, %u], ", c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX,
           c->blockDimY, c->blockDimZ);
    for (const CUlaunchAttribute *a = c->attrs; a < c->attrs + c->numAttrs; a++) {
        if (a->id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)
            RECORD("\"cluster\": [%u, %u, %u], ", a->value.clusterDim.x, a->value.clusterDim.y, a->value.clusterDim.z);
        if (a->id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE) RECORD("\"cooperative\": %d, ", a->value.cooperative);
        if (a->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
            RECORD("\"dependent\": %d, ", a->value.programmaticStreamSerializationAllowed);
    }
    RECORD("\"args\": [");
    for (const char *kind = strchr(function->name, '_') + 1; *kind; kind++, args++) {
        if (*kind == 'm') record_map(*args);
        else RECORD("%lu", *kind == 'w' ? *(uint64_t *)*args : *(uint32_t *)*args);
        if (kind[1]) RECORD(", ");
    }
    RECORD("]}\n");
    return OK;
}
