// SPDX-License-Identifier: GPL-2.0
/* With modeset=1 it holds each GPU that is bound when it loads, and no process shows for that. */
#include <linux/device.h>
#include <linux/module.h>

#include "nvidia.h"

static bool modeset;
module_param(modeset, bool, 0400);

static struct kobject *folders[32];

static int __init drm_init(void)
{
	int minor;

	for (minor = 0; modeset && minor < ARRAY_SIZE(folders); minor++) {
		struct device *dev = nvidia_add_handles(minor, 1);

		if (dev)
			folders[minor] = kobject_create_and_add("drm", &dev->kobj);
	}
	return 0;
}

static void __exit drm_exit(void)
{
	int minor;

	for (minor = 0; minor < ARRAY_SIZE(folders); minor++) {
		if (folders[minor])
			nvidia_add_handles(minor, -1);
		kobject_put(folders[minor]);
	}
}

module_init(drm_init);
module_exit(drm_exit);
MODULE_DESCRIPTION("Stand-in for nvidia-drm");
MODULE_LICENSE("GPL");
