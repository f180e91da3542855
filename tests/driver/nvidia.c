// SPDX-License-Identifier: GPL-2.0
/* The test driver with the name, the major and the options that NVIDIA's packages go by. */
#define NAME		"nvidia"
#define FIXED_MAJOR	195
#define MAJOR_NAME	"nvidia-frontend"
#include "testgpu.c"
#include "nvidia.h"

static int NVreg_ModifyDeviceFiles = 1;
module_param(NVreg_ModifyDeviceFiles, int, 0444);
static int NVreg_DynamicPowerManagement = 3;
module_param(NVreg_DynamicPowerManagement, int, 0444);

int nvidia_gpu_count(void)
{
	int minor, count = 0;

	for (minor = 0; minor < MINORS; minor++)
		count += !!gpus[minor];
	return count;
}
EXPORT_SYMBOL(nvidia_gpu_count);

struct device *nvidia_add_handles(int minor, int count)
{
	struct gpu *gpu;

	mutex_lock(&lock);
	gpu = gpus[minor];
	if (gpu)
		gpu->handles += count;
	mutex_unlock(&lock);
	return gpu ? &gpu->dev->dev : NULL;
}
EXPORT_SYMBOL(nvidia_add_handles);
