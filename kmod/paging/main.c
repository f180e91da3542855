// SPDX-License-Identifier: GPL-2.0
/*
 * /dev/barswap-paging: starting and stopping. Paging needs no open file, so it outlives barswapd.
 */
#include "internal.h"

#include <linux/capability.h>
#include <linux/cpu.h>
#include <linux/miscdevice.h>
#include <linux/security.h>
#include <linux/suspend.h>
#include <linux/uaccess.h>

/* The feature's bit is in EBX of this leaf of CPUID. */
#define EXTENDED_FEATURES	0x80000008
#define HAS_INVLPGB		BIT(3)

static DEFINE_MUTEX(lock);
static bool is_paging;

static void tear_down(void)
{
	empty_queue();
	drop_table();
	empty_queue();
	pci_lock_rescan_remove();
	unpin_windows();
	pci_unlock_rescan_remove();
	cpu_hotplug_enable();
}

static int set_up(struct file *control, const struct barswap_page_table *table)
{
	int error;

	/* A hold must know which CPUs there are. */
	cpu_hotplug_disable();
	pci_lock_rescan_remove();
	error = take_table(table) ?: pin_windows();
	pci_unlock_rescan_remove();
	if (error)
		return error;
	allow_kernel_maps();
	return prove_paging(control);
}

static int start(struct file *control, const void __user *pointer)
{
	struct barswap_page_table table;
	int error;

	if (copy_from_user(&table, pointer, sizeof(table)))
		return -EFAULT;
	if (is_paging)
		return compare_table(&table);
	/* A table can lead a mapping to any address. */
	if (security_locked_down(LOCKDOWN_PCI_ACCESS))
		return -EPERM;
	/*
	 * Such a CPU flushes others' TLBs with no interrupt, which leaves their write-combining
	 * buffers.
	 */
	if (cpuid_ebx(EXTENDED_FEATURES) & HAS_INVLPGB) {
		pr_err("cannot page on a CPU that has INVLPGB\n");
		return -EOPNOTSUPP;
	}
	error = set_up(control, &table);
	if (error) {
		WARN_ON(forbid_kernel_maps());
		tear_down();
		return error;
	}
	counters = (struct barswap_paging_counters){};
	WRITE_ONCE(is_paging, true);
	__module_get(THIS_MODULE);
	return 0;
}

static int stop(void)
{
	struct bar *bar;

	if (!is_paging)
		return 0;
	for_each_bar(bar)
		if (READ_ONCE(bar->dev->dev.driver))
			return -EBUSY;
	if (forbid_kernel_maps())
		return -EBUSY;
	tear_down();
	WRITE_ONCE(is_paging, false);
	module_put(THIS_MODULE);
	return 0;
}

static long paging_ioctl(struct file *control, unsigned int command, unsigned long argument)
{
	void __user *pointer = (void __user *)argument;
	long result = -ENOTTY;

	if (!capable(CAP_SYS_ADMIN))
		return -EPERM;
	mutex_lock(&lock);
	if (command == BARSWAP_START_PAGING)
		result = start(control, pointer);
	else if (command == BARSWAP_STOP_PAGING)
		result = stop();
	else if (command == BARSWAP_COUNT_PAGING)
		result = copy_to_user(pointer, &counters, sizeof(counters)) ? -EFAULT : 0;
	mutex_unlock(&lock);
	return result;
}

/* Firmware sets the bridges up as it likes when the machine wakes, and tells nobody. */
static int on_power_event(struct notifier_block *block, unsigned long event, void *unused)
{
	if (!READ_ONCE(is_paging) || (event != PM_SUSPEND_PREPARE && event != PM_HIBERNATION_PREPARE))
		return NOTIFY_DONE;
	pr_err("the machine cannot sleep while GPUs are paged; stop barswapd first\n");
	return notifier_from_errno(-EBUSY);
}

static struct notifier_block power_notifier = { .notifier_call = on_power_event };

static const struct file_operations control_operations = {
	.owner = THIS_MODULE,
	.unlocked_ioctl = paging_ioctl,
	.mmap = map_for_proof,
};

static struct miscdevice control_device = {
	.minor = MISC_DYNAMIC_MINOR,
	.name = "barswap-paging",
	.fops = &control_operations,
	.mode = 0600,
};

static int __init load(void)
{
	int error = register_hold();

	if (error)
		return error;
	error = register_stepping();
	if (error)
		goto undo_hold;
	error = attach_hooks();
	if (error)
		goto undo_stepping;
	error = register_pm_notifier(&power_notifier);
	if (error)
		goto undo_hooks;
	error = misc_register(&control_device);
	if (!error)
		return 0;

	unregister_pm_notifier(&power_notifier);
undo_hooks:
	detach_hooks();
undo_stepping:
	unregister_stepping();
undo_hold:
	unregister_hold();
	return error;
}

static void __exit unload(void)
{
	misc_deregister(&control_device);
	unregister_pm_notifier(&power_notifier);
	detach_hooks();
	unregister_stepping();
	unregister_hold();
}

module_init(load);
module_exit(unload);
MODULE_DESCRIPTION("Lets PCI BARs share addresses, by routing each when it is touched");
MODULE_LICENSE("GPL");
