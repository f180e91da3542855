// SPDX-License-Identifier: GPL-2.0
/* Builds the board that the parameters describe, and has the kernel enumerate its cards again. */
#include <linux/io.h>
#include <linux/module.h>

#include "twin.h"

#define MAX_DEAD	3
#define LOW_WINDOW	0x80000000
#define LOW_WINDOWS_END	0xfec00000
#define VIEWS		0xae000000	/* Under MMCONFIG, SeaBIOS puts nothing. */
#define VIEW_SIZE	SZ_2M
#define NIC_ADDRESS	0x61f400000ULL
#define SLOT_SIZE	(16ULL << 30)

struct card cards[MAX_CARDS];
struct die dies[MAX_DIES];
unsigned int card_count, die_count;
u8 nic_bus;

static char *models[MAX_CARDS];
module_param_array(models, charp, &card_count, 0444);
MODULE_PARM_DESC(models, "What each root port holds: k80, p40 or resizable");

static unsigned int stuck;
module_param(stuck, uint, 0444);
MODULE_PARM_DESC(stuck, "Bit N: die N keeps its BAR1's size whatever it is told");

static unsigned int decode_off;
module_param(decode_off, uint, 0444);
MODULE_PARM_DESC(decode_off, "Bit N: memory decode starts off along card N's path");

static unsigned long dead[MAX_DEAD];
static unsigned int dead_count;
module_param_array(dead, ulong, &dead_count, 0444);
MODULE_PARM_DESC(dead, "16 GiB ranges in which no die answers");

static unsigned int low_window;
module_param(low_window, uint, 0444);
MODULE_PARM_DESC(low_window, "How many bytes of root window are free below 4 GiB, or 0 for all");

bool is_dead(u64 address)
{
	int i;

	for (i = 0; i < dead_count; i++)
		if (address - dead[i] < SLOT_SIZE)
			return true;
	return false;
}

/* A rescan would take the size of what SeaBIOS left as the least that a window needs. */
static void __init close_windows(u8 bus, unsigned int devfn)
{
	qemu_write(bus, devfn, PCI_IO_BASE, 2, 0x00f0);
	qemu_write(bus, devfn, PCI_MEMORY_BASE, 4, 0xfff0);
	qemu_write(bus, devfn, PCI_PREF_LIMIT_UPPER32, 4, 0);
	qemu_write(bus, devfn, PCI_PREF_MEMORY_BASE, 4, 0xfff0);
	qemu_write(bus, devfn, PCI_PREF_BASE_UPPER32, 4, 0);
}

static int __init list_dies(void)
{
	unsigned int i, side;

	for (i = 0; i < card_count; i++) {
		cards[i].model = model_named(models[i]);
		if (!cards[i].model)
			return -EINVAL;
		for (side = 0; side < cards[i].model->dies; side++, die_count++) {
			dies[die_count].card = &cards[i];
			dies[die_count].side = side;
			dies[die_count].stuck = stuck & BIT(die_count);
		}
	}
	return 0;
}

static int __init set_up_die(struct die *die)
{
	u64 view = VIEWS + (die - dies) * VIEW_SIZE;
	struct card *card = die->card;

	close_windows(0, PORT(card - cards));
	if (card->up_bus) {
		close_windows(card->up_bus, 0);
		close_windows(card->down_bus, DOWNSTREAM(die->side));
	}
	qemu_place(0, VIEW(die - dies), view);
	die->registers = ioremap(view, VIEW_SIZE);
	if (!die->registers)
		return -ENOMEM;
	power_up(die);
	/* This is how firmware leaves it. */
	die->config[PCI_COMMAND / 4] |= PCI_COMMAND_MEMORY;
	return 0;
}

/* Only the port's window is moved: the rescan then has one place to put the NIC's BAR. */
static int __init set_up_nic(struct pci_dev *port)
{
	struct resource *window = &port->resource[PCI_BRIDGE_PREF_MEM_WINDOW];
	u32 low = lower_32_bits(NIC_ADDRESS);

	nic_bus = port->subordinate->number;
	pci_stop_and_remove_bus_device(list_first_entry(&port->subordinate->devices,
							struct pci_dev, bus_list));
	pci_bus_set_ops(port->subordinate, &twin_ops);
	if (window->parent)
		release_resource(window);
	window->start = NIC_ADDRESS;
	window->end = NIC_ADDRESS + SZ_1M - 1;
	window->flags = IORESOURCE_MEM | IORESOURCE_PREFETCH | IORESOURCE_MEM_64 |
			PCI_PREF_RANGE_TYPE_64;
	qemu_write(0, port->devfn, PCI_PREF_MEMORY_BASE, 4, low | low >> 16);
	qemu_write(0, port->devfn, PCI_PREF_BASE_UPPER32, 4, upper_32_bits(NIC_ADDRESS));
	qemu_write(0, port->devfn, PCI_PREF_LIMIT_UPPER32, 4, upper_32_bits(NIC_ADDRESS));
	return insert_resource(&iomem_resource, window);
}

/* Reserves what is free of a root window, from an address up to the end of the low ones. */
static int __init reserve_gaps(struct resource *window, u64 from)
{
	u64 at = max(from, window->start), end = min_t(u64, window->end, LOW_WINDOWS_END - 1) + 1;

	while (at < end) {
		struct resource *next = window->child;
		u64 gap_end;

		while (next && next->end < at)
			next = next->sibling;
		gap_end = next ? min(next->start, end) : end;
		if (gap_end > at && !__request_region(window, at, gap_end - at, "Reserved", 0))
			return -EBUSY;
		at = next ? next->end + 1 : end;
	}
	return 0;
}

static int __init narrow_low_windows(struct pci_bus *root)
{
	struct resource *window;
	int i, error = 0;

	pci_bus_for_each_resource(root, window, i)
		if (!error && window && resource_type(window) == IORESOURCE_MEM)
			error = reserve_gaps(window, (u64)LOW_WINDOW + low_window);
	return error;
}

static int __init stop_decoding(struct pci_dev *dev, void *unused)
{
	u16 command;

	pci_read_config_word(dev, PCI_COMMAND, &command);
	pci_write_config_word(dev, PCI_COMMAND, command & ~PCI_COMMAND_MEMORY);
	return 0;
}

static bool __init holds_card(struct pci_dev *dev)
{
	return dev->devfn >= PORT(0) && dev->devfn < PORT(card_count);
}

static int __init replace_devices(struct pci_bus *root)
{
	struct pci_dev *dev, *next, *nic_port = NULL;
	int i, error = 0;

	list_for_each_entry_safe(dev, next, &root->devices, bus_list) {
		if (dev->devfn == NIC_PORT)
			nic_port = dev;
		else if (holds_card(dev))
			pci_stop_and_remove_bus_device(dev);
	}
	if (!request_mem_region(VIEWS, MAX_DIES * VIEW_SIZE, "Reserved"))
		return -EBUSY;
	/* QEMU prefers what was mapped last, so these answer only where nothing else does. */
	for (i = 0; i < 3; i++)
		qemu_place(0, LOW_ONES(i), LOW_WINDOW + i * SZ_256M);
	survey();
	for (i = 0; !error && i < die_count; i++)
		error = set_up_die(&dies[i]);
	for (i = 0; i < dead_count; i++) {
		qemu_place(0, DEAD_ONES(2 * i), dead[i]);
		qemu_place(0, DEAD_ONES(2 * i + 1), dead[i] + SLOT_SIZE - SZ_256M);
	}
	if (!error && nic_port)
		error = set_up_nic(nic_port);
	if (!error && low_window)
		error = narrow_low_windows(root);
	if (error)
		return error;
	pci_bus_set_ops(root, &twin_ops);
	/* With its place free, one card would fit, and on the real board none does. */
	if (!nic_port && !request_mem_region(NIC_ADDRESS, SZ_1M, "k80twin"))
		return -EBUSY;
	pci_rescan_bus(root);
	if (!nic_port)
		release_mem_region(NIC_ADDRESS, SZ_1M);

	list_for_each_entry(dev, &root->devices, bus_list) {
		if (holds_card(dev) && (decode_off & BIT(PCI_SLOT(dev->devfn - PORT(0))))) {
			pci_walk_bus(dev->subordinate, stop_decoding, NULL);
			stop_decoding(dev, NULL);
		}
	}
	return 0;
}

static int __init k80twin_init(void)
{
	struct pci_bus *root = pci_find_bus(0, 0);
	int error;

	qemu_attach(root);
	if (qemu_read(0, VIEW(0), PCI_VENDOR_ID, 4) != 0x11101af4)
		return -ENODEV;
	pci_lock_rescan_remove();
	error = list_dies() ?: replace_devices(root) ?: publish_report();
	pci_unlock_rescan_remove();
	/* Buses may use this module's accessors by now, so it cannot simply fail to load. */
	if (error)
		panic("k80twin: error %d\n", error);
	return 0;
}

module_init(k80twin_init);
MODULE_DESCRIPTION("Presents a test guest's emulated devices as Tesla K80s");
MODULE_LICENSE("GPL");
