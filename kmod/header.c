// SPDX-License-Identifier: GPL-2.0
/* Reading addresses out of a function's registers. */
#include <linux/sizes.h>

#include "managed.h"

#define BRIDGE_BARS 2

void barswap_read_header(struct pci_dev *dev, struct header *header)
{
	int word;

	pci_read_config_word(dev, PCI_COMMAND, &header->command);
	for (word = 0; word < ARRAY_SIZE(header->words); word++)
		pci_read_config_dword(dev, PCI_BASE_ADDRESS_0 + 4 * word, &header->words[word]);
}

enum bar_kind barswap_bar_kind(struct pci_dev *dev, const struct header *header, int bar)
{
	int at, count = pci_is_bridge(dev) ? BRIDGE_BARS : PCI_STD_NUM_BARS;
	enum bar_kind kind = NOT_A_BAR;

	if (bar >= count)
		return NOT_A_BAR;
	for (at = 0; at <= bar; at++) {
		u32 value = header->bars[at];

		if (kind == WIDE_BAR)
			kind = UPPER_HALF;
		else if (value & PCI_BASE_ADDRESS_SPACE_IO)
			kind = IO_BAR;
		else if ((value & PCI_BASE_ADDRESS_MEM_TYPE_64) && at + 1 < count)
			kind = WIDE_BAR;
		else
			kind = NARROW_BAR;
	}
	return kind;
}

bool barswap_is_memory_bar(struct pci_dev *dev, const struct header *header, int bar)
{
	enum bar_kind kind = barswap_bar_kind(dev, header, bar);

	return kind == NARROW_BAR || kind == WIDE_BAR;
}

/* No CPU reaches the last address, and leaving it out keeps every size and end within 64 bits. */
static struct barswap_range between(u64 first, u64 last)
{
	last = min(last, U64_MAX - 1);
	if (first > last)
		return (struct barswap_range){};
	return (struct barswap_range){ first, last - first + 1 };
}

static struct barswap_range window(u32 low, u32 upper_base, u32 upper_limit)
{
	return between((u64)upper_base << 32 | (low & 0xfff0) << 16,
		       (u64)upper_limit << 32 | (low & 0xfff00000) | (SZ_1M - 1));
}

/* The kinds are taken from the registers as they were found, since a write cannot change them. */
struct barswap_range barswap_range_at(struct managed *entry, const struct header *header, int place)
{
	const u32 *words = header->words;
	u64 address, size;

	if (place >= BARSWAP_MEMORY_WINDOW && !pci_is_bridge(entry->dev))
		return (struct barswap_range){};
	if (place == BARSWAP_MEMORY_WINDOW)
		return window(words[WORD_AT(PCI_MEMORY_BASE)], 0, 0);
	if (place == BARSWAP_PREFETCH_WINDOW) {
		u32 low = words[WORD_AT(PCI_PREF_MEMORY_BASE)];

		if (!(entry->found.words[WORD_AT(PCI_PREF_MEMORY_BASE)] & PCI_PREF_RANGE_TYPE_64))
			return window(low, 0, 0);
		return window(low, words[WORD_AT(PCI_PREF_BASE_UPPER32)],
			      words[WORD_AT(PCI_PREF_LIMIT_UPPER32)]);
	}
	size = entry->sizes[place];
	if (!size)
		return (struct barswap_range){};
	address = header->bars[place];
	if (barswap_bar_kind(entry->dev, &entry->found, place) == WIDE_BAR)
		address |= (u64)header->bars[place + 1] << 32;
	return between(address & -size, address | (size - 1));
}

struct barswap_range barswap_resource(struct pci_dev *dev, int index)
{
	struct resource *res = &dev->resource[index];

	if (resource_type(res) != IORESOURCE_MEM || !res->parent)
		return (struct barswap_range){};
	return between(res->start, res->end);
}
