// SPDX-License-Identifier: GPL-2.0
/* It has a major of the kernel's choosing, and makes no nodes. */
#include <linux/fs.h>
#include <linux/module.h>

#include "nvidia.h"

static const struct file_operations operations = { .owner = THIS_MODULE };
static int major;

static int __init uvm_init(void)
{
	major = nvidia_gpu_count() ? register_chrdev(0, "nvidia-uvm", &operations) : -ENODEV;
	return min(major, 0);
}

static void __exit uvm_exit(void)
{
	unregister_chrdev(major, "nvidia-uvm");
}

module_init(uvm_init);
module_exit(uvm_exit);
MODULE_DESCRIPTION("Stand-in for nvidia-uvm");
MODULE_LICENSE("GPL");
