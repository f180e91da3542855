// SPDX-License-Identifier: GPL-2.0
/* Entries in the iomem tree that keep the kernel's allocator out, and let drivers' claims in. */
#include <linux/pci.h>

#include "internal.h"

struct reservation {
	struct list_head link;
	struct resource res;
	struct device *host;	/* owns the root window that is the parent, if one is */
};

static LIST_HEAD(reservations);

static int insert(struct resource *parent, struct device *host, u64 start, u64 end,
		  struct list_head *made)
{
	struct resource wanted = DEFINE_RES_MEM_NAMED(start, end - start + 1, "barswap");
	struct reservation *entry;
	int error;

	list_for_each_entry(entry, &reservations, link)
		if (entry->host == host && resource_contains(&entry->res, &wanted))
			return 0;
	entry = kzalloc(sizeof(*entry), GFP_KERNEL);
	if (!entry)
		return -ENOMEM;
	entry->res = wanted;
	error = insert_resource(parent, &entry->res);
	if (!error && entry->res.parent == parent) {
		entry->host = get_device(host);
		list_add(&entry->link, made);
		return 0;
	}
	/* Another's entry covers the range already, and could be freed with ours inside it. */
	if (!error)
		remove_resource(&entry->res);
	kfree(entry);
	return error;
}

static void drop(struct list_head *list)
{
	struct reservation *entry, *next;

	list_for_each_entry_safe(entry, next, list, link) {
		remove_resource(&entry->res);
		put_device(entry->host);
		list_del(&entry->link);
		kfree(entry);
	}
}

int barswap_reserve(const struct barswap_range *range)
{
	struct resource *window, wanted = DEFINE_RES_MEM(range->start, range->size);
	struct pci_bus *bus = NULL;
	bool inside = false;
	int i, error = 0;
	LIST_HEAD(made);

	/* The allocator looks only inside root windows, so the entries go inside them. */
	while ((bus = pci_find_next_bus(bus))) {
		pci_bus_for_each_resource(bus, window, i) {
			if (error || !window || resource_type(window) != IORESOURCE_MEM ||
			    !resource_overlaps(window, &wanted))
				continue;
			inside |= resource_contains(window, &wanted);
			error = insert(window, bus->bridge, max(window->start, wanted.start),
				       min(window->end, wanted.end), &made);
		}
	}
	/* A range across the edge of a root window cannot have one entry, and needs no more. */
	if (!error && !inside &&
	    insert(&iomem_resource, NULL, wanted.start, wanted.end, &made) == -ENOMEM)
		error = -ENOMEM;
	if (error)
		drop(&made);
	list_splice(&made, &reservations);
	return error;
}

void barswap_drop_reservations(void)
{
	drop(&reservations);
}

static u64 nearer_edge(const struct resource *res, u64 from, u64 limit)
{
	u64 edge;

	if (!res || resource_type(res) != IORESOURCE_MEM)
		return limit;
	edge = round_down(res->start, PAGE_SIZE);
	if (edge <= from)
		edge = PAGE_ALIGN(res->end + 1);
	return edge > from ? min(edge, limit) : limit;
}

/* Returns the next page after `from` at which a PCI resource or a reservation begins or ends. */
u64 barswap_next_edge(u64 from, u64 limit)
{
	struct reservation *entry;
	struct pci_dev *dev = NULL;
	struct pci_bus *bus = NULL;
	struct resource *window;
	int i;

	for_each_pci_dev(dev)
		for (i = 0; i < PCI_NUM_RESOURCES; i++)
			limit = nearer_edge(&dev->resource[i], from, limit);
	while ((bus = pci_find_next_bus(bus)))
		pci_bus_for_each_resource(bus, window, i)
			limit = nearer_edge(window, from, limit);
	list_for_each_entry(entry, &reservations, link)
		limit = nearer_edge(&entry->res, from, limit);
	return limit;
}
