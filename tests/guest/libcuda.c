/*
 * A stand-in for libcuda.so.1, with the calls that barswap makes. Each entry of
 * CUDA_VISIBLE_DEVICES, or else of BARSWAP_DIES, is a GPU. Its VRAM is the window that its node in
 * BARSWAP_NODES maps, or plain memory where there are no nodes, as on the simulator. With none of those
 * variables, each /dev/nvidiaN that can be opened is a GPU.
 *
 * -DCORRUPT spoils every copy out. -DPEERS lets the GPUs reach each other whatever the driver's options
 * say.
 */
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { SUCCESS = 0, OUT_OF_MEMORY = 2, NO_DEVICE = 100, INVALID_CONTEXT = 201 };

#define MAX_GPUS 16
#define VRAM_SIZE (4 << 20)
/* Clear of the words by which the tests and the test driver know a die. */
#define VRAM_OFFSET (1 << 20)

static struct context {
	char *vram;
	size_t used;
} contexts[MAX_GPUS], *current;
static char *nodes[MAX_GPUS];
static int gpus;

static int split(const char *variable, char **words)
{
	char *text = strdup(getenv(variable) ?: "");
	int count = 0;

	for (char *word = strtok(text, " ,"); word && count < MAX_GPUS; word = strtok(NULL, " ,"))
		words[count++] = word;
	return count;
}

static void find_nodes(void)
{
	for (int minor = 0; minor < MAX_GPUS; minor++) {
		char path[32];

		snprintf(path, sizeof(path), "/dev/nvidia%d", minor);
		if (open(path, O_RDWR) >= 0)
			nodes[gpus++] = strdup(path);
	}
}

int cuInit(unsigned int flags)
{
	char *dies[MAX_GPUS];

	split("BARSWAP_NODES", nodes);
	gpus = split("CUDA_VISIBLE_DEVICES", dies) ?: split("BARSWAP_DIES", dies);
	if (!gpus)
		find_nodes();
	return gpus ? SUCCESS : NO_DEVICE;
}

int cuDriverGetVersion(int *version)
{
	*version = 11040;
	return SUCCESS;
}

int cuDeviceGetCount(int *count)
{
	*count = gpus;
	return SUCCESS;
}

int cuDeviceGet(int *device, int ordinal)
{
	*device = ordinal;
	return ordinal < gpus ? SUCCESS : NO_DEVICE;
}

int cuDeviceCanAccessPeer(int *can, int device, int peer)
{
	FILE *file = fopen("/proc/driver/nvidia/params", "r");
	char parameters[4096] = "";

	*can = file && fread(parameters, 1, sizeof(parameters) - 1, file) && !strstr(parameters, "ForceP2P=0");
#ifdef PEERS
	*can = 1;
#endif
	if (file)
		fclose(file);
	return SUCCESS;
}

int cuCtxCreate_v2(struct context **context, unsigned int flags, int device)
{
	const char *node = nodes[device];
	char *window = mmap(NULL, VRAM_OFFSET + VRAM_SIZE, PROT_READ | PROT_WRITE,
			    node ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS,
			    node ? open(node, O_RDWR) : -1, 0);

	if (window == MAP_FAILED)
		return NO_DEVICE;
	*context = current = &contexts[device];
	current->vram = window + VRAM_OFFSET;
	return SUCCESS;
}

int cuCtxSetCurrent(struct context *context)
{
	current = context;
	return context->vram ? SUCCESS : INVALID_CONTEXT;
}

int cuCtxSynchronize(void)
{
	return current ? SUCCESS : INVALID_CONTEXT;
}

int cuCtxDestroy_v2(struct context *context)
{
	munmap(context->vram - VRAM_OFFSET, VRAM_OFFSET + VRAM_SIZE);
	context->vram = NULL;
	return SUCCESS;
}

int cuMemAlloc_v2(uint64_t *address, size_t size)
{
	if (size > VRAM_SIZE - current->used)
		return OUT_OF_MEMORY;
	*address = current->used;
	current->used += size;
	return SUCCESS;
}

int cuMemGetInfo_v2(size_t *free, size_t *total)
{
	*free = VRAM_SIZE - current->used;
	*total = VRAM_SIZE;
	return SUCCESS;
}

int cuMemsetD8_v2(uint64_t address, unsigned char value, size_t size)
{
	memset(current->vram + address, value, size);
	return SUCCESS;
}

int cuMemcpyHtoD_v2(uint64_t address, const void *data, size_t size)
{
	memcpy(current->vram + address, data, size);
	return SUCCESS;
}

int cuMemcpyDtoH_v2(char *data, uint64_t address, size_t size)
{
	memcpy(data, current->vram + address, size);
#ifdef CORRUPT
	data[size / 2] ^= 1;
#endif
	return SUCCESS;
}
