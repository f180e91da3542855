// SPDX-License-Identifier: GPL-2.0
/* Loading it loads the driver, and `modprobe -r` of it may unload the driver too. */
#include <linux/module.h>

#include "nvidia.h"

static int __init modeset_init(void)
{
	pr_info("nvidia-modeset: %d GPUs\n", nvidia_gpu_count());
	return 0;
}

static void __exit modeset_exit(void)
{
}

module_init(modeset_init);
module_exit(modeset_exit);
MODULE_DESCRIPTION("Stand-in for nvidia-modeset");
MODULE_LICENSE("GPL");
