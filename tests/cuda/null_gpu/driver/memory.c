// Device memory, pinned memory, and copies between them.
//
// Device memory is addresses with nothing behind them: the host crashes if it reads one, as on a real GPU.
#include "null_gpu.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>

#define MOST_REGIONS (1 << 16)
#define PAGE_BYTES (2UL << 20)
// A larger copy to the host leaves its target untouched, so that an offload of many GiB takes no memory.
#define ZEROED_PINNED_BYTES (1 << 20)
#define ZEROED_PAGEABLE_BYTES (32 << 20)

struct region {
  char* start;
  size_t bytes;
};

struct regions {
  int count;
  struct region all[MOST_REGIONS];
};

static struct regions device, pinned;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void add_region(struct regions* regions, void* start, size_t bytes) {
  pthread_mutex_lock(&lock);
  if (regions->count == MOST_REGIONS) abort();
  regions->all[regions->count++] = (struct region){start, bytes};
  pthread_mutex_unlock(&lock);
}

// The region that holds an address, or one of no bytes.
static struct region find_region(struct regions* regions, const void* address, bool remove) {
  struct region found = {0};
  pthread_mutex_lock(&lock);
  for (int n = 0; n < regions->count; n++) {
    struct region region = regions->all[n];
    if ((char*)address < region.start || (char*)address >= region.start + region.bytes) continue;
    found = region;
    if (remove) regions->all[n] = regions->all[--regions->count];
    break;
  }
  pthread_mutex_unlock(&lock);
  return found;
}

static bool is_on_device(const void* address) { return find_region(&device, address, false).bytes; }

static bool is_pinned(const void* address) { return find_region(&pinned, address, false).bytes; }

static void* map_addresses(size_t bytes, int protection) {
  return mmap(NULL, bytes ? bytes : 1, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

static cudaError_t refuse_in_capture(const char* what) {
  return report_fault(cudaErrorStreamCaptureUnsupported, what, "during a capture");
}

cudaError_t cudaMalloc(void** address, size_t bytes) {
  if (thread_is_capturing()) return refuse_in_capture("cudaMalloc");
  if (!take_from_card(bytes)) return fail_with(cudaErrorMemoryAllocation);
  *address = map_addresses(bytes, PROT_NONE);
  add_region(&device, *address, bytes);
  return cudaSuccess;
}

cudaError_t cudaFree(void* address) {
  if (!address) return cudaSuccess;
  if (thread_is_capturing()) return refuse_in_capture("cudaFree");
  struct region region = find_region(&device, address, true);
  munmap(region.start, region.bytes);
  give_to_card(region.bytes);
  return cudaSuccess;
}

// Virtual memory, which expandable segments and vLLM's sleep use. A handle is just its size.

CUresult cuMemGetAllocationGranularity(size_t* bytes, const CUmemAllocationProp* properties,
                                       CUmemAllocationGranularity_flags option) {
  *bytes = PAGE_BYTES;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t bytes, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
  CUdeviceptr start = (CUdeviceptr)map_addresses(bytes + PAGE_BYTES, PROT_NONE);
  *address = (start + PAGE_BYTES - 1) / PAGE_BYTES * PAGE_BYTES;
  add_region(&device, (void*)*address, bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t bytes) {
  struct region region = find_region(&device, (void*)address, true);
  munmap(region.start, region.bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes, const CUmemAllocationProp* properties,
                     unsigned long long flags) {
  if (!take_from_card(bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
  *handle = bytes;
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  give_to_card(handle);
  return CUDA_SUCCESS;
}

// Memory that another process opens. It stays on the account of its owner.

CUresult cuMemExportToShareableHandle(void* descriptor, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
  if (type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) return CUDA_ERROR_NOT_SUPPORTED;
  *(int*)descriptor = open("/dev/null", O_RDONLY);
  return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* descriptor,
                                        CUmemAllocationHandleType type) {
  *handle = 0;
  return CUDA_SUCCESS;
}

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* address) {
  struct region region = find_region(&device, address, false);
  memcpy(handle, &region, sizeof region);
  return cudaSuccess;
}

cudaError_t cudaIpcOpenMemHandle(void** address, cudaIpcMemHandle_t handle, unsigned flags) {
  struct region region;
  memcpy(&region, &handle, sizeof region);
  *address = map_addresses(region.bytes, PROT_NONE);
  add_region(&device, *address, region.bytes);
  return cudaSuccess;
}

cudaError_t cudaIpcCloseMemHandle(void* address) {
  struct region region = find_region(&device, address, true);
  munmap(region.start, region.bytes);
  return cudaSuccess;
}

// Pinned memory.

cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned flags) {
  if (thread_is_capturing()) return refuse_in_capture("cudaHostAlloc");
  *address = map_addresses(bytes, PROT_READ | PROT_WRITE);
  add_region(&pinned, *address, bytes);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* address) {
  struct region region = find_region(&pinned, address, true);
  munmap(region.start, region.bytes);
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void* address, size_t bytes, unsigned flags) {
  add_region(&pinned, address, bytes);
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* address) {
  find_region(&pinned, address, true);
  return cudaSuccess;
}

cudaError_t cudaHostGetDevicePointer(void** on_device, void* on_host, unsigned flags) {
  *on_device = on_host;
  return cudaSuccess;
}

// What an address is. Triton asks the driver, and so refuses a tensor on the host.

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes* attributes, const void* address) {
  memset(attributes, 0, sizeof *attributes);
  if (is_on_device(address)) attributes->type = cudaMemoryTypeDevice;
  if (is_pinned(address)) attributes->type = cudaMemoryTypeHost;
  attributes->devicePointer = (void*)address;
  attributes->hostPointer = (void*)address;
  return cudaSuccess;
}

CUresult cuPointerGetAttribute(void* answer, CUpointer_attribute attribute, CUdeviceptr address) {
  if (!is_on_device((void*)address) && !is_pinned((void*)address)) return CUDA_ERROR_INVALID_VALUE;
  *(CUdeviceptr*)answer = address;
  return CUDA_SUCCESS;
}

// Copies.

static cudaError_t copy(void* target, const void* source, size_t bytes, enum cudaMemcpyKind kind) {
  if (kind == cudaMemcpyHostToHost) memmove(target, source, bytes);
  if (kind == cudaMemcpyDeviceToHost) {
    size_t limit = is_pinned(target) ? ZEROED_PINNED_BYTES : ZEROED_PAGEABLE_BYTES;
    if (bytes <= limit) memset(target, 0, bytes);
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* target, const void* source, size_t bytes, enum cudaMemcpyKind kind) {
  if (thread_is_capturing()) return refuse_in_capture("cudaMemcpy");
  return copy(target, source, bytes, kind);
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
  // CUDA allows this with pinned memory, but each replay would then use a buffer that has long been given back.
  if (is_captured(stream) && kind != cudaMemcpyDeviceToDevice) return refuse_in_capture("a copy with the host");
  return copy(target, source, bytes, kind);
}
