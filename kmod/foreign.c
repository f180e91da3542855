// SPDX-License-Identifier: GPL-2.0
/* Whether addresses belong to RAM, to firmware, or to a device that is not managed. */
#include <linux/acpi.h>

#include <asm/e820/api.h>

#include "managed.h"

/*
 * Devices with this id hold the chipset's own ranges, which the iomem tree lists like any free
 * window.
 */
#define MOTHERBOARD_ID "PNP0C02"
#define MAX_MOTHERBOARD_RANGES 128

static struct barswap_range motherboard[MAX_MOTHERBOARD_RANGES];
static int motherboard_count = -1;

static acpi_status note_resource(struct acpi_resource *resource, void *unused)
{
	struct resource_win found = {};
	struct barswap_range *range;

	if (!acpi_dev_resource_memory(resource, &found.res) &&
	    !acpi_dev_resource_address_space(resource, &found))
		return AE_OK;
	if (resource_type(&found.res) != IORESOURCE_MEM)
		return AE_OK;
	/* With no room for another, it is safe to call everything the chipset's. */
	if (motherboard_count == MAX_MOTHERBOARD_RANGES) {
		motherboard[0] = (struct barswap_range){ .size = U64_MAX };
		return AE_OK;
	}
	range = &motherboard[motherboard_count++];
	*range = (struct barswap_range){ found.res.start, resource_size(&found.res) };
	return AE_OK;
}

static acpi_status note_device(acpi_handle device, u32 depth, void *context, void **result)
{
	acpi_walk_resources(device, METHOD_NAME__CRS, note_resource, NULL);
	return AE_OK;
}

static bool is_motherboards(const struct barswap_range *range)
{
	int i;

	if (motherboard_count < 0) {
		motherboard_count = 0;
		if (!acpi_disabled)
			acpi_get_devices(MOTHERBOARD_ID, note_device, NULL, NULL);
	}
	for (i = 0; i < motherboard_count; i++)
		if (barswap_overlaps(&motherboard[i], range))
			return true;
	return false;
}

/* A root port's own BARs lie outside every window, and are never moved. */
static bool is_ours(struct pci_dev *dev, int index, struct pci_dev *bridge)
{
	if (bridge && barswap_is_below(dev, bridge))
		return true;
	return barswap_find_managed(dev) &&
	       (index >= PCI_BRIDGE_RESOURCES || !pci_is_root_bus(dev->bus));
}

static bool overlaps_anothers_resource(const struct barswap_range *range, struct pci_dev *bridge)
{
	struct pci_dev *dev = NULL;
	bool overlaps = false;
	int index;

	for_each_pci_dev(dev) {
		for (index = 0; index < PCI_NUM_RESOURCES; index++) {
			struct barswap_range own = barswap_resource(dev, index);

			overlaps |= barswap_overlaps(&own, range) && !is_ours(dev, index, bridge);
		}
	}
	return overlaps;
}

/* A claim is a part of the iomem tree that is in use. It is ours if it lies in a BAR of ours. */
static int is_anothers_claim(struct resource *claim, void *bridge)
{
	struct barswap_range range = { claim->start, resource_size(claim) };
	struct pci_dev *dev = NULL;
	bool is_in_ours = false;
	int bar;

	for_each_pci_dev(dev) {
		for (bar = 0; bar < PCI_STD_NUM_BARS; bar++) {
			struct barswap_range own = barswap_resource(dev, bar);

			is_in_ours |= barswap_covers(&own, &range) && is_ours(dev, bar, bridge);
		}
	}
	return !is_in_ours;
}

/* What lies behind `bridge`, if there is one, counts as ours. */
bool barswap_is_foreign(const struct barswap_range *range, struct pci_dev *bridge)
{
	u64 start = range->start, end = barswap_end_of(range);

	return barswap_has_ram(range) || e820__mapped_any(start, end, 0) || is_motherboards(range) ||
	       overlaps_anothers_resource(range, bridge) ||
	       walk_iomem_res_desc(IORES_DESC_NONE, IORESOURCE_MEM | IORESOURCE_BUSY, start, end - 1,
				   bridge, is_anothers_claim) > 0;
}
