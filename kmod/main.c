// SPDX-License-Identifier: GPL-2.0
/* /dev/barswap, and the checks that all its requests share. */
#include <linux/capability.h>
#include <linux/delay.h>
#include <linux/miscdevice.h>
#include <linux/module.h>
#include <linux/pci.h>
#include <linux/uaccess.h>

#include "internal.h"

#define LOCK_ATTEMPTS 10

DEFINE_MUTEX(barswap_lock);

static int stop_at_first(struct resource *found, void *unused)
{
	return 1;
}

/* Up to Linux 6.11, region_intersects() misses RAM that is listed inside another entry. */
bool barswap_has_ram(const struct barswap_range *range)
{
	return walk_iomem_res_desc(IORES_DESC_NONE, IORESOURCE_SYSTEM_RAM, range->start,
				   range->start + range->size - 1, NULL, stop_at_first) > 0;
}

int barswap_check_range(const struct barswap_range *range, u64 alignment)
{
	/* That is the CPU's limit, unless the paging module has added its far addresses. */
	u64 reach = iomem_resource.end + 1;

	if (!range->size || !IS_ALIGNED(range->start | range->size, alignment))
		return -EINVAL;
	if (range->start >= reach || range->size > reach - range->start)
		return -ERANGE;
	return barswap_has_ram(range) ? -EADDRINUSE : 0;
}

/* A hung unbind holds the lock for good, but a reader of sysfs only for a moment. */
bool barswap_lock_briefly(struct device *dev)
{
	int attempt;

	for (attempt = 0; attempt < LOCK_ATTEMPTS; attempt++) {
		if (device_trylock(dev))
			return true;
		msleep(1);
	}
	return false;
}

union request {
	struct barswap_device device;
	struct barswap_register word;
	struct barswap_range range;
	struct barswap_window window;
};

/* Both kinds of request begin with the function's address. */
static int act_on_function(unsigned int command, union request *request)
{
	struct barswap_register *word = &request->word;
	struct pci_dev *dev = pci_get_domain_bus_and_slot(word->domain, word->bus, word->devfn);
	int result;

	if (!dev)
		return -ENODEV;
	if (command == BARSWAP_DESCRIBE)
		result = barswap_describe(dev, &request->device);
	else if (command == BARSWAP_MANAGE)
		result = barswap_manage(dev);
	else if (command == BARSWAP_WRITE_CONFIG)
		result = barswap_write_config(dev, word->offset, word->value);
	else
		result = barswap_access_strap(dev, word->offset, &word->value,
					      command == BARSWAP_WRITE_STRAP);
	pci_dev_put(dev);
	return result;
}

static int open_window(const struct barswap_window *request)
{
	int error = barswap_check_range(&request->range, PAGE_SIZE);

	if (!error && barswap_is_locked_down())
		error = barswap_check_window(&request->range);
	return error ?: barswap_open_window(&request->range, request->owner);
}

static long barswap_ioctl(struct file *file, unsigned int command, unsigned long pointer)
{
	union request request;
	const struct barswap_range *range = &request.range;
	int result;

	if (!capable(CAP_SYS_ADMIN))
		return -EPERM;
	if (_IOC_TYPE(command) != BARSWAP_IOCTL_TYPE || _IOC_SIZE(command) > sizeof(request))
		return -ENOTTY;
	if (copy_from_user(&request, (void __user *)pointer, _IOC_SIZE(command)))
		return -EFAULT;

	mutex_lock(&barswap_lock);
	switch (command) {
	case BARSWAP_DESCRIBE:
	case BARSWAP_MANAGE:
	case BARSWAP_WRITE_CONFIG:
	case BARSWAP_READ_STRAP:
	case BARSWAP_WRITE_STRAP:
		result = act_on_function(command, &request);
		break;
	case BARSWAP_RESERVE:
		result = barswap_check_range(range, PAGE_SIZE) ?: barswap_reserve(range);
		break;
	case BARSWAP_FORGET:
		result = barswap_forget();
		if (!result)
			barswap_release_managed();
		break;
	case BARSWAP_OPEN_WINDOW:
		result = open_window(&request.window);
		break;
	case BARSWAP_REVOKE:
		barswap_revoke_owner(request.window.owner);
		result = 0;
		break;
	default:
		result = -ENOTTY;
	}
	mutex_unlock(&barswap_lock);
	if (command == BARSWAP_READ_STRAP && !result &&
	    copy_to_user((void __user *)pointer, &request.word, sizeof(request.word)))
		return -EFAULT;
	return result;
}

static int on_bus_event(struct notifier_block *block, unsigned long event, void *device)
{
	struct pci_dev *dev = to_pci_dev((struct device *)device);

	mutex_lock(&barswap_lock);
	barswap_follow_described(dev, event);
	barswap_follow_managed(dev, event);
	mutex_unlock(&barswap_lock);
	return NOTIFY_DONE;
}

static struct notifier_block barswap_pci_notifier = { .notifier_call = on_bus_event };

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
	/* This cannot fail, since whatever would make it busy also pins the module. */
	barswap_forget();
	mutex_unlock(&barswap_lock);
	bus_unregister_notifier(&pci_bus_type, &barswap_pci_notifier);
}

module_init(barswap_init);
module_exit(barswap_exit);
MODULE_DESCRIPTION("Tells the kernel where barswapd put PCI BARs, and makes revocable windows");
MODULE_LICENSE("GPL");
