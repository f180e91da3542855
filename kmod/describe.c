// SPDX-License-Identifier: GPL-2.0
/*
 * Changes where the kernel believes BARs and bridge windows are.
 *
 * The iomem tree allows no overlap, and pci_enable_device() wants each resource to have a
 * parent. So a described resource leaves the tree and hangs from a root of its own.
 */
#include <linux/module.h>
#include <linux/pci.h>
#include <linux/sizes.h>

#include "internal.h"

/* The ROM has a place here, though it has none in a request. */
#define ROM BARSWAP_RANGES
#define PLACES (ROM + 1)

struct described {
	struct list_head link;
	struct pci_dev *dev;	/* not counted: the notifier makes it NULL first */
	u64 name;		/* from name_of() */
	u8 bus;
	unsigned long mask;
	bool driven;		/* an endpoint with a driver, which pins the module */
	struct resource originals[PLACES];
	struct resource roots[PLACES];
};

/* The list is sorted by bus number, so that a bridge comes before all that is behind it. */
static LIST_HEAD(devices);

static struct described *find(struct pci_dev *dev)
{
	struct described *entry;

	list_for_each_entry(entry, &devices, link)
		if (entry->dev == dev)
			return entry;
	return NULL;
}

/* Returns the address and the model, which a device keeps through a removal and a rescan. */
static u64 name_of(struct pci_dev *dev)
{
	u64 address = (u32)pci_domain_nr(dev->bus) << 16 | pci_dev_id(dev);

	return address << 32 | (u32)dev->vendor << 16 | dev->device;
}

static struct described *add(struct pci_dev *dev)
{
	struct described *next, *entry;

	/* A rescan places a device inside described windows, so its first places are kept. */
	list_for_each_entry(entry, &devices, link) {
		if (!entry->dev && entry->name == name_of(dev)) {
			entry->dev = dev;
			return entry;
		}
	}
	entry = kzalloc(sizeof(*entry), GFP_KERNEL);
	if (!entry)
		return NULL;
	entry->dev = dev;
	entry->name = name_of(dev);
	entry->bus = dev->bus->number;
	list_for_each_entry(next, &devices, link)
		if (next->bus > entry->bus)
			break;
	list_add_tail(&entry->link, &next->link);
	return entry;
}

static struct resource *resource_at(struct pci_dev *dev, int place)
{
	if (place == ROM)
		return &dev->resource[PCI_ROM_RESOURCE];
	if (place < BARSWAP_MEMORY_WINDOW)
		return &dev->resource[place];
	return &dev->resource[PCI_BRIDGE_MEM_WINDOW + place - BARSWAP_MEMORY_WINDOW];
}

/* The register is asked, because the kernel wipes the flags of what it could not place. */
static unsigned long bar_flags(struct pci_dev *dev, int bar)
{
	unsigned long flags = IORESOURCE_MEM | IORESOURCE_SIZEALIGN;
	bool wide = false;
	u32 value = 0;
	int at;

	if (bar >= (pci_is_bridge(dev) ? 2 : PCI_STD_NUM_BARS))
		return 0;
	for (at = 0; at <= bar; at += 1 + wide) {
		pci_read_config_dword(dev, PCI_BASE_ADDRESS_0 + 4 * at, &value);
		wide = (value & (PCI_BASE_ADDRESS_SPACE | PCI_BASE_ADDRESS_MEM_TYPE_MASK)) ==
		       PCI_BASE_ADDRESS_MEM_TYPE_64;
		if (at == bar)
			break;
	}
	if (at != bar || (value & PCI_BASE_ADDRESS_SPACE_IO))
		return 0;
	if (value & PCI_BASE_ADDRESS_MEM_PREFETCH)
		flags |= IORESOURCE_PREFETCH;
	return flags | (wide ? IORESOURCE_MEM_64 : 0) | (value & ~PCI_BASE_ADDRESS_MEM_MASK);
}

/* Returns 0 if the device has no memory range at this place. */
static unsigned long flags_at(struct pci_dev *dev, int place)
{
	u16 base;

	if (place < BARSWAP_MEMORY_WINDOW)
		return bar_flags(dev, place);
	if (!pci_is_bridge(dev))
		return 0;
	if (place == BARSWAP_MEMORY_WINDOW)
		return IORESOURCE_MEM;
	pci_read_config_word(dev, PCI_PREF_MEMORY_BASE, &base);
	if ((base & PCI_PREF_RANGE_TYPE_MASK) != PCI_PREF_RANGE_TYPE_64)
		return IORESOURCE_MEM | IORESOURCE_PREFETCH;
	return IORESOURCE_MEM | IORESOURCE_PREFETCH | IORESOURCE_MEM_64 | PCI_PREF_RANGE_TYPE_64;
}

static bool lies_at(const struct resource *res, const struct barswap_range *range)
{
	if (!res->parent)
		return !range->size;
	return res->start == range->start && resource_size(res) == range->size;
}

static int check(struct pci_dev *dev, int place, const struct barswap_range *range,
		 unsigned long flags)
{
	bool bar = place < BARSWAP_MEMORY_WINDOW;

	if (!flags || (bar && range->size && !is_power_of_2(range->size)))
		return -EINVAL;
	/* The kernel has the MSI-X table mapped where the BAR was. */
	if (bar && dev->msix_enabled && !lies_at(resource_at(dev, place), range))
		return -EBUSY;
	if (!range->size)
		return 0;
	if (!(flags & IORESOURCE_MEM_64) && range->start + range->size > SZ_4G)
		return -ERANGE;
	return barswap_check_range(range, bar ? range->size : SZ_1M);
}

static void detach(struct described *entry, int place)
{
	struct resource *res = resource_at(entry->dev, place), *root = &entry->roots[place];

	/* Unlike release_resource(), this leaves a neighbour's children in the tree. */
	if (res->parent)
		remove_resource(res);
	res->child = res->sibling = NULL;
	/* What a rescan put into a described window must not be left pointing at its root. */
	while (root->child)
		release_resource(root->child);
}

static void move(struct described *entry, int place, const struct barswap_range *range,
		 unsigned long flags)
{
	struct resource *res = resource_at(entry->dev, place), *root = &entry->roots[place];

	if (!__test_and_set_bit(place, &entry->mask)) {
		entry->originals[place] = *res;
		*root = (struct resource){ .name = "barswap", .end = -1, .flags = IORESOURCE_MEM };
	} else if (res->parent == root && lies_at(res, range)) {
		return;
	}
	detach(entry, place);
	res->start = res->end = res->flags = 0;
	if (!range->size)
		return;
	res->start = range->start;
	res->end = range->start + range->size - 1;
	res->flags = flags;
	/*
	 * The kernel must never write a far address into the BAR, as it would when the die wakes.
	 */
	if (range->start >> boot_cpu_data.x86_phys_bits)
		res->flags |= IORESOURCE_PCI_FIXED;
	WARN_ON(request_resource(root, res));
}

static int describe_locked(struct pci_dev *dev, const struct barswap_device *request)
{
	unsigned long flags[BARSWAP_RANGES], mask = request->mask;
	struct described *entry;
	int place, error;

	if (dev->dev.driver && !(pci_is_bridge(dev) && !strcmp(dev->dev.driver->name, "pcieport")))
		return -EBUSY;
	if (!mask && barswap_is_locked_down())
		return 0;
	for_each_set_bit(place, &mask, BARSWAP_RANGES) {
		flags[place] = flags_at(dev, place);
		error = check(dev, place, &request->ranges[place], flags[place]);
		if (!error && barswap_is_locked_down())
			error = barswap_check_description(dev, place, &request->ranges[place]);
		if (error)
			return error;
	}
	entry = find(dev) ?: add(dev);
	if (!entry)
		return -ENOMEM;
	/* A ROM decodes nothing, but left in the tree it could lie across a BAR's new place. */
	if (dev->resource[PCI_ROM_RESOURCE].parent)
		move(entry, ROM, &(struct barswap_range){}, 0);
	for_each_set_bit(place, &mask, BARSWAP_RANGES)
		move(entry, place, &request->ranges[place], flags[place]);
	return 0;
}

int barswap_describe(struct pci_dev *dev, const struct barswap_device *request)
{
	int error;

	if (request->mask >> BARSWAP_RANGES)
		return -EINVAL;
	if (!barswap_lock_briefly(&dev->dev))
		return -EBUSY;
	error = describe_locked(dev, request);
	device_unlock(&dev->dev);
	return error;
}

static void restore(struct described *entry, int place)
{
	struct resource *res = resource_at(entry->dev, place), *was = &entry->originals[place];
	struct resource *parent;

	res->start = was->start;
	res->end = was->end;
	res->flags = was->flags;
	if (!was->parent)
		return;
	/* The old parent may be gone. Insertion takes back the children. */
	parent = pci_find_parent_resource(entry->dev, res);
	if (!parent || insert_resource(parent, res)) {
		pci_warn(entry->dev, "barswap: %pR is no longer free\n", res);
		res->flags |= IORESOURCE_UNSET;
	}
}

int barswap_forget(void)
{
	struct described *entry, *next;
	int place;

	list_for_each_entry(entry, &devices, link)
		if (entry->driven)
			return -EBUSY;
	barswap_drop_reservations();
	list_for_each_entry_safe(entry, next, &devices, link) {
		if (!entry->dev) {
			list_del(&entry->link);
			kfree(entry);
		}
	}
	list_for_each_entry(entry, &devices, link)
		for_each_set_bit(place, &entry->mask, PLACES)
			detach(entry, place);
	list_for_each_entry_safe(entry, next, &devices, link) {
		for_each_set_bit(place, &entry->mask, PLACES)
			restore(entry, place);
		list_del(&entry->link);
		kfree(entry);
	}
	return 0;
}

void barswap_follow_described(struct pci_dev *dev, unsigned long event)
{
	struct described *entry = find(dev);
	int place;

	if (!entry)
		return;
	switch (event) {
	case BUS_NOTIFY_BIND_DRIVER:
		if (pci_is_bridge(entry->dev) || entry->driven)
			break;
		entry->driven = try_module_get(THIS_MODULE);
		/* Unloading has begun: finish it before the probe reads any address. */
		if (!entry->driven)
			barswap_forget();
		break;
	case BUS_NOTIFY_DRIVER_NOT_BOUND:
	case BUS_NOTIFY_UNBOUND_DRIVER:
		if (entry->driven)
			module_put(THIS_MODULE);
		entry->driven = false;
		break;
	case BUS_NOTIFY_REMOVED_DEVICE:
		for_each_set_bit(place, &entry->mask, PLACES)
			detach(entry, place);
		entry->dev = NULL;
		break;
	}
}
