// SPDX-License-Identifier: GPL-2.0
/* The test driver with the name, the major and the options that NVIDIA's packages go by. */
#define NAME		"nvidia"
#define FIXED_MAJOR	195
#define MAJOR_NAME	"nvidia-frontend"
#define PUBLISH_PARAMETERS() publish_parameters()
static void publish_parameters(void);
#include "testgpu.c"
#include "nvidia.h"

static char *NVreg_RegistryDwords = "";
module_param(NVreg_RegistryDwords, charp, 0);

static int NVreg_ModifyDeviceFiles = 1;
module_param(NVreg_ModifyDeviceFiles, int, 0444);
static int NVreg_DynamicPowerManagement = 3;
module_param(NVreg_DynamicPowerManagement, int, 0444);

static int show_parameters(struct seq_file *out, void *unused)
{
	seq_printf(out, "RegistryDwords: \"%s\"\n", NVreg_RegistryDwords);
	return 0;
}

static void publish_parameters(void)
{
	if (proc_gpus)
		proc_create_single("driver/nvidia/params", 0444, NULL, show_parameters);
}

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
