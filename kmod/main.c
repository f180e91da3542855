// SPDX-License-Identifier: GPL-2.0
/* /dev/barswap, and the checks that all its requests share. */
#include <linux/capability.h>
#include <linux/miscdevice.h>
#include <linux/mm.h>
#include <linux/module.h>
#include <linux/pci.h>
#include <linux/uaccess.h>

#include "internal.h"

DEFINE_MUTEX(barswap_lock);

static int check_bounds(const struct barswap_range *range, u64 alignment)
{
	u64 reach = BIT_ULL(boot_cpu_data.x86_phys_bits);

	if (!range->size || !IS_ALIGNED(range->start | range->size, alignment))
		return -EINVAL;
	if (range->start >= reach || range->size > reach - range->start)
		return -ERANGE;
	return 0;
}

int barswap_check_range(const struct barswap_range *range, u64 alignment)
{
	int error = check_bounds(range, alignment);

	if (error)
		return error;
	if (region_intersects(range->start, range->size, IORESOURCE_SYSTEM_RAM,
			      IORES_DESC_NONE) != REGION_DISJOINT)
		return -EADDRINUSE;
	return 0;
}

static long barswap_ioctl(struct file *file, unsigned int command, unsigned long pointer)
{
	union {
		struct barswap_device device;
		struct barswap_range range;
		struct barswap_mapping mapping;
		struct barswap_owned owned;
	} request;
	const struct barswap_range *range = &request.range;
	int result;

	if (!capable(CAP_SYS_ADMIN))
		return -EPERM;
	if (_IOC_TYPE(command) != BARSWAP_IOCTL_TYPE || _IOC_SIZE(command) > sizeof(request))
		return -ENOTTY;
	if (copy_from_user(&request, (void __user *)pointer, _IOC_SIZE(command)))
		return -EFAULT;
	if (command == BARSWAP_DUP_MAPPING)
		return barswap_dup_mapping(&request.mapping, (void __user *)pointer);

	mutex_lock(&barswap_lock);
	switch (command) {
	case BARSWAP_DESCRIBE:
		result = barswap_describe(&request.device);
		break;
	case BARSWAP_RESERVE:
		result = barswap_check_range(range, PAGE_SIZE) ?: barswap_reserve(range);
		break;
	case BARSWAP_FORGET:
		result = barswap_forget();
		break;
	case BARSWAP_OPEN_WINDOW:
		request.owned.owner = 0;
		fallthrough;
	case BARSWAP_OPEN_OWNED:
		result = barswap_check_range(range, PAGE_SIZE) ?:
			 barswap_open_window(range, request.owned.owner);
		break;
	case BARSWAP_REVOKE:
		/* This only takes away, so it may sweep across RAM. */
		result = check_bounds(range, PAGE_SIZE) ?: barswap_revoke(range, NULL);
		break;
	case BARSWAP_REVOKE_OWNED:
		result = barswap_revoke(range, &request.owned.owner);
		break;
	default:
		result = -ENOTTY;
	}
	mutex_unlock(&barswap_lock);
	return result;
}

static const struct file_operations control_operations = {
	.owner = THIS_MODULE,
	.unlocked_ioctl = barswap_ioctl,
	.compat_ioctl = compat_ptr_ioctl,
};

static struct miscdevice control = {
	.minor = MISC_DYNAMIC_MINOR,
	.name = "barswap",
	.fops = &control_operations,
	.mode = 0600,
};

static int __init barswap_init(void)
{
	int error = bus_register_notifier(&pci_bus_type, &barswap_pci_notifier);

	if (error)
		return error;
	error = misc_register(&control);
	if (error)
		bus_unregister_notifier(&pci_bus_type, &barswap_pci_notifier);
	return error;
}

static void __exit barswap_exit(void)
{
	misc_deregister(&control);
	mutex_lock(&barswap_lock);
	/* Cannot fail: whatever would make it busy also pins the module. */
	barswap_forget();
	mutex_unlock(&barswap_lock);
	bus_unregister_notifier(&pci_bus_type, &barswap_pci_notifier);
}

module_init(barswap_init);
module_exit(barswap_exit);
MODULE_DESCRIPTION("Tells the kernel where barswapd put PCI BARs, and makes revocable windows");
MODULE_LICENSE("GPL");
