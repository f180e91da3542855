// A ggml plug-in that stands in for CUDA under `barswap run`: one device for each node of
// tests/driver in BARSWAP_NODES. Every buffer is a mapping of that die's window and the CPU computes
// in place, so a job that runs while another die has its slot computes nonsense. The simulator's
// dies have no nodes, so there each entry of CUDA_VISIBLE_DEVICES gets ordinary memory.

#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <ggml-backend-impl.h>
#include <ggml-cpu.h>

#define MAX_DIES 16
#define MAX_BUFFERS 64
#define PAGE 4096
#define K80_BYTES ((off_t)11441 << 20)
// What lies before holds the die's signature and the driver's marks.
#define FIRST_OFFSET (1 << 20)

static struct die {
  char name[16];
  int fd;
  // Space is used again only once the end is reached, so the host can find the weights afterwards.
  off_t next, size;
  struct extent {
    void *memory;
    off_t start, end;
  } extents[MAX_BUFFERS];
  struct ggml_backend_device device;
  struct ggml_backend_buffer_type buffer_type;
} dies[MAX_DIES];
static size_t die_count;

static const char *buffer_type_name(ggml_backend_buffer_type_t type) {
  return ((struct die *)type->context)->name;
}

// With NULL, it finds one that is not in use.
static struct extent *extent_of(struct die *die, void *memory) {
  for (struct extent *extent = die->extents; extent < die->extents + MAX_BUFFERS; extent++)
    if (extent->memory == memory)
      return extent;
  GGML_ABORT("%s has too many buffers", die->name);
}

static void unmap(ggml_backend_buffer_t buffer) {
  *extent_of(buffer->buft->context, buffer->context) = (struct extent){0};
  munmap(buffer->context, buffer->size);
}

// The first free offset from `start` on, or 0. The last page holds the die's signature.
static off_t room(struct die *die, off_t start, size_t bytes) {
  if (bytes > (size_t)(die->size - PAGE - start))
    return 0;
  for (struct extent *extent = die->extents; extent < die->extents + MAX_BUFFERS; extent++)
    if (extent->start < start + (off_t)bytes && start < extent->end)
      return room(die, extent->end, bytes);
  return start;
}

static ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t type, size_t bytes) {
  struct die *die = type->context;
  off_t start = room(die, die->next, bytes) ?: room(die, FIRST_OFFSET, bytes);
  if (!start)
    return NULL;
  void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, die->fd, start);
  if (memory == MAP_FAILED)
    return NULL;
  die->next = start + GGML_PAD(bytes, PAGE);
  *extent_of(die, NULL) = (struct extent){memory, start, die->next};
  ggml_backend_buffer_t buffer = ggml_backend_cpu_buffer_from_ptr(memory, bytes);
  buffer->buft = type;
  buffer->iface.free_buffer = unmap;
  return buffer;
}

static size_t alignment(ggml_backend_buffer_type_t type) { return 64; }

static const char *device_name(ggml_backend_dev_t device) {
  return ((struct die *)device->context)->name;
}

static void memory(ggml_backend_dev_t device, size_t *available, size_t *total) {
  // So that a small model needs several dies.
  const char *mib = getenv("DIE_MIB");
  *available = *total = mib ? strtoull(mib, NULL, 10) << 20 : (size_t)((struct die *)device->context)->size;
}

static enum ggml_backend_dev_type device_type(ggml_backend_dev_t device) {
  return GGML_BACKEND_DEVICE_TYPE_GPU;
}

static void properties(ggml_backend_dev_t device, struct ggml_backend_dev_props *out) {
  *out = (struct ggml_backend_dev_props){
      .name = device_name(device),
      .description = device_name(device),
      .type = device_type(device),
  };
  memory(device, &out->memory_free, &out->memory_total);
}

static ggml_backend_t start(ggml_backend_dev_t device, const char *parameters) {
  ggml_backend_t backend = ggml_backend_cpu_init();
  if (backend) {
    ggml_backend_cpu_set_n_threads(backend, 1);
    backend->device = device;
  }
  return backend;
}

static ggml_backend_buffer_type_t buffer_type(ggml_backend_dev_t device) {
  return &((struct die *)device->context)->buffer_type;
}

static bool supports_op(ggml_backend_dev_t device, const struct ggml_tensor *op) { return true; }

static bool supports_buffer_type(ggml_backend_dev_t device, ggml_backend_buffer_type_t type) {
  return type == buffer_type(device);
}

static const char *registry_name(ggml_backend_reg_t registry) { return "windows"; }

static size_t device_count(ggml_backend_reg_t registry) { return die_count; }

static ggml_backend_dev_t device_at(ggml_backend_reg_t registry, size_t index) {
  return &dies[index].device;
}

static const struct ggml_backend_device_i DEVICE = {
    .get_name = device_name,
    .get_description = device_name,
    .get_memory = memory,
    .get_type = device_type,
    .get_props = properties,
    .init_backend = start,
    .get_buffer_type = buffer_type,
    .supports_op = supports_op,
    .supports_buft = supports_buffer_type,
};

static const struct ggml_backend_buffer_type_i BUFFER_TYPE = {
    .get_name = buffer_type_name,
    .alloc_buffer = allocate,
    .get_alignment = alignment,
};

static int ordinary_memory(void) {
  int fd = memfd_create("die", MFD_CLOEXEC);
  return ftruncate(fd, K80_BYTES) ? -1 : fd;
}

// It exits on failure, or else the server would fall back to the CPU.
ggml_backend_reg_t ggml_backend_init(void) {
  static struct ggml_backend_reg registry = {
      .api_version = GGML_BACKEND_API_VERSION,
      .iface = {.get_name = registry_name, .get_device_count = device_count, .get_device = device_at},
  };
  bool has_nodes = *(getenv("BARSWAP_NODES") ?: "");
  char *nodes = strdup(getenv(has_nodes ? "BARSWAP_NODES" : "CUDA_VISIBLE_DEVICES") ?: "");
  for (char *node = strtok(nodes, " ,"); node; node = strtok(NULL, " ,")) {
    GGML_ASSERT(die_count < MAX_DIES);
    struct die *die = &dies[die_count++];
    *die = (struct die){
        .fd = has_nodes ? open(node, O_RDWR | O_CLOEXEC) : ordinary_memory(),
        .next = FIRST_OFFSET,
        .device = {.iface = DEVICE, .reg = &registry, .context = die},
        .buffer_type = {.iface = BUFFER_TYPE, .device = &die->device, .context = die},
    };
    snprintf(die->name, sizeof die->name, "CUDA%d", (int)(die - dies));
    if (die->fd < 0 || (die->size = lseek(die->fd, 0, SEEK_END)) < 0) {
      perror(node);
      exit(1);
    }
  }
  return &registry;
}
