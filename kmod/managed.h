/* SPDX-License-Identifier: GPL-2.0 */
#ifndef BARSWAP_MANAGED_H
#define BARSWAP_MANAGED_H

#include <linux/sizes.h>

#include "internal.h"

#define NO_BAR (-1)
/* No die's big BAR is smaller, even when it is shrunk, and no GPU's registers take this much. */
#define LEAST_BIG_BAR SZ_256M

/*
 * The registers of a function that decide addresses. A bridge has its windows in place of BARs 2 to
 * 5.
 */
struct header {
	u16 command;
	union {
		u32 words[(PCI_PREF_LIMIT_UPPER32 - PCI_BASE_ADDRESS_0) / 4 + 1];
		u32 bars[PCI_STD_NUM_BARS];
	};
};

/* This gives the index in header.words of the register at an offset. */
#define WORD_AT(offset) (((offset) - PCI_BASE_ADDRESS_0) / 4)

enum bar_kind { NOT_A_BAR, IO_BAR, NARROW_BAR, WIDE_BAR, UPPER_HALF };

struct managed {
	struct list_head link;
	struct pci_dev *dev;	/* not counted: the notifier drops this entry first */
	struct header found;
	u64 sizes[PCI_STD_NUM_BARS];
	int big_bar;		/* the only BAR that a window may map, or NO_BAR */
	u64 found_size;		/* of that BAR */
	bool is_resized;	/* the size of the big BAR may have changed since it was measured */
	bool is_driven;
	bool leads_to_a_die;
};

extern struct list_head barswap_managed;

struct managed *barswap_find_managed(struct pci_dev *dev);
bool barswap_is_below(struct pci_dev *dev, struct pci_dev *bridge);
void barswap_read_with_sizes(struct managed *entry, struct header *header);

void barswap_read_header(struct pci_dev *dev, struct header *header);
enum bar_kind barswap_bar_kind(struct pci_dev *dev, const struct header *header, int bar);
bool barswap_is_memory_bar(struct pci_dev *dev, const struct header *header, int bar);
/* Returns the range that the registers give a BAR or window, decoding or not. It may be empty. */
struct barswap_range barswap_range_at(struct managed *entry, const struct header *header, int place);
/* Returns where the kernel believes that one of a function's resources is. */
struct barswap_range barswap_resource(struct pci_dev *dev, int index);

bool barswap_is_foreign(const struct barswap_range *range, struct pci_dev *bridge);
int barswap_check_header(struct managed *entry, const struct header *old, const struct header *new);
bool barswap_leads_only_to(struct managed *die, int bar, const struct barswap_range *range);
void barswap_make_safe_to_bind(struct managed *die);
void barswap_revoke_unsafe(struct managed *entry, const struct header *header);

static inline u64 barswap_end_of(const struct barswap_range *range)
{
	return range->start + range->size;
}

static inline bool barswap_overlaps(const struct barswap_range *a, const struct barswap_range *b)
{
	return a->size && b->size && a->start < barswap_end_of(b) && b->start < barswap_end_of(a);
}

static inline bool barswap_covers(const struct barswap_range *outer, const struct barswap_range *inner)
{
	return outer->start <= inner->start && barswap_end_of(inner) <= barswap_end_of(outer);
}

static inline bool barswap_decodes(const struct header *header)
{
	return header->command & PCI_COMMAND_MEMORY;
}

#endif
