// SPDX-License-Identifier: GPL-2.0
/*
 * What keeps this module from giving root more than lockdown leaves it. Three rules hold:
 *
 * 1. No bridge is given an address that is RAM's, firmware's or another device's. A die has a bridge
 *    to itself, so its BARs reach no further, whatever they hold.
 * 2. A window maps only big BARs, of dies that have no driver and are not bus masters.
 * 3. A driver is told only what the BARs hold, and only its own die answers for its registers.
 *
 * Root can have the kernel turn decoding on at any time, so no rule counts on its being off.
 */
#include <linux/security.h>

#include "managed.h"

/* A window whose base is above its limit is closed. */
#define CLOSED_WINDOW 0x0000fff0

/* Lockdown cannot be lifted, and the kernel logs each question that it answers with yes. */
bool barswap_is_locked_down(void)
{
	static bool is_locked_down;

	if (!is_locked_down)
		is_locked_down = security_locked_down(LOCKDOWN_PCI_ACCESS);
	return is_locked_down;
}

static bool is_window(int place)
{
	return place >= BARSWAP_MEMORY_WINDOW;
}

/* Returns whether a bridge may take the part of a range that lies in none of the `held` ones. */
static bool may_take(struct managed *entry, int place, struct barswap_range range,
		     const struct barswap_range *held, int count)
{
	struct barswap_range before = {}, after = {};
	u64 end = barswap_end_of(&range);

	if (!range.size)
		return true;
	if (!count)
		return entry->leads_to_a_die &&
		       !barswap_is_foreign(&range, is_window(place) ? entry->dev : NULL);
	if (!barswap_overlaps(&range, held))
		return may_take(entry, place, range, held + 1, count - 1);
	if (range.start < held->start)
		before = (struct barswap_range){ range.start, held->start - range.start };
	if (barswap_end_of(held) < end)
		after = (struct barswap_range){ barswap_end_of(held), end - barswap_end_of(held) };
	return may_take(entry, place, before, held + 1, count - 1) &&
	       may_take(entry, place, after, held + 1, count - 1);
}

/* Returns where the kernel believes that a BAR is, if it is one of a die's registers. */
static struct barswap_range registers_at(struct managed *die, int bar)
{
	if (die->found.bars[bar] & PCI_BASE_ADDRESS_MEM_PREFETCH)
		return (struct barswap_range){};
	return barswap_resource(die->dev, bar);
}

/*
 * Returns whether an access on its way to a die's BAR passes a BAR or window that does not lead
 * there.
 */
static bool is_rival(struct managed *entry, int place, struct managed *die, int bar)
{
	struct pci_dev *parent = pci_upstream_bridge(entry->dev);

	if (entry == die)
		return place != bar;
	if (barswap_is_below(die->dev, entry->dev))
		return !is_window(place);
	return !parent || barswap_is_below(die->dev, parent);
}

static bool hides_registers(struct managed *entry, int place, const struct barswap_range *range)
{
	struct managed *die;
	int bar;

	list_for_each_entry(die, &barswap_managed, link) {
		for (bar = 0; die->is_driven && bar < PCI_STD_NUM_BARS; bar++) {
			struct barswap_range used = registers_at(die, bar);

			if (barswap_overlaps(&used, range) && is_rival(entry, place, die, bar))
				return true;
		}
	}
	return false;
}

/* Returns 0 if a function may go from one set of registers to the other. */
int barswap_check_header(struct managed *entry, const struct header *old, const struct header *new)
{
	bool begins_to_decode = barswap_decodes(new) && !barswap_decodes(old);
	int place;

	for (place = 0; place < BARSWAP_RANGES; place++) {
		struct barswap_range range = barswap_range_at(entry, new, place);
		struct barswap_range was = barswap_range_at(entry, old, place);
		/* What firmware or the kernel gave it can always be put back. */
		struct barswap_range held[] = { barswap_range_at(entry, &entry->found, place), was };

		if (!begins_to_decode && range.start == was.start && range.size == was.size)
			continue;
		if (hides_registers(entry, place, &range))
			return -EPERM;
		/* A reset leaves a window over RAM, which must not then be turned on. */
		if (pci_is_bridge(entry->dev) && !may_take(entry, place, range, held, 2 - begins_to_decode))
			return -EPERM;
	}
	return 0;
}

static bool may_be_mapped(struct managed *entry, int bar)
{
	return bar == entry->big_bar && !entry->is_driven;
}

/* Cuts off each window that would reach more of a function than it may, with these registers. */
void barswap_revoke_unsafe(struct managed *entry, const struct header *header)
{
	int bar;

	for (bar = 0; bar < PCI_STD_NUM_BARS; bar++) {
		struct barswap_range range = barswap_range_at(entry, header, bar);

		if (range.size && !may_be_mapped(entry, bar))
			barswap_revoke_range(&range);
	}
}

int barswap_check_window(const struct barswap_range *range)
{
	struct managed *entry;
	bool is_in_a_big_bar = false;
	int bar;

	list_for_each_entry(entry, &barswap_managed, link) {
		struct header header;

		barswap_read_with_sizes(entry, &header);
		for (bar = 0; bar < PCI_STD_NUM_BARS; bar++) {
			struct barswap_range own = barswap_range_at(entry, &header, bar);

			if (!barswap_overlaps(&own, range))
				continue;
			if (!may_be_mapped(entry, bar))
				return -EPERM;
			if (!is_in_a_big_bar && barswap_covers(&own, range) && own.size >= LEAST_BIG_BAR)
				is_in_a_big_bar = !barswap_is_foreign(&own, NULL);
		}
	}
	return is_in_a_big_bar ? 0 : -EPERM;
}

/*
 * Returns whether an access to one of a die's BARs reaches that BAR, and nothing else that is
 * managed.
 */
bool barswap_leads_only_to(struct managed *die, int bar, const struct barswap_range *range)
{
	struct managed *entry;
	int place;

	list_for_each_entry(entry, &barswap_managed, link) {
		bool must_forward = entry == die || barswap_is_below(die->dev, entry->dev);
		bool forwards = false;
		struct header header;

		if (!must_forward && !is_rival(entry, 0, die, bar))
			continue;
		barswap_read_header(entry->dev, &header);
		for (place = 0; barswap_decodes(&header) && place < BARSWAP_RANGES; place++) {
			struct barswap_range own = barswap_range_at(entry, &header, place);

			if (!is_rival(entry, place, die, bar))
				forwards |= barswap_covers(&own, range);
			else if (barswap_overlaps(&own, range))
				return false;
		}
		if (must_forward && !forwards)
			return false;
	}
	return true;
}

int barswap_check_description(struct pci_dev *dev, int place, const struct barswap_range *range)
{
	struct managed *entry = barswap_find_managed(dev);
	struct barswap_range own;
	struct header header;

	if (!entry)
		return -EPERM;
	if (!range->size)
		return 0;
	barswap_read_with_sizes(entry, &header);
	own = barswap_range_at(entry, &header, place);
	if (own.start != range->start || own.size != range->size)
		return -EPERM;
	/* Rule 1 has seen to a bridge's windows. */
	return !is_window(place) && barswap_is_foreign(range, NULL) ? -EPERM : 0;
}

/* No bridge forwards address 0, so a BAR that is put there answers nothing. */
static void set_place(struct managed *entry, int place, u64 address)
{
	struct pci_dev *dev = entry->dev;
	int offset = PCI_BASE_ADDRESS_0 + 4 * place;

	pci_warn(dev, "barswap: moving a BAR or window, so that a driver finds its own registers\n");
	if (place == BARSWAP_MEMORY_WINDOW) {
		pci_write_config_dword(dev, PCI_MEMORY_BASE, CLOSED_WINDOW);
	} else if (place == BARSWAP_PREFETCH_WINDOW) {
		pci_write_config_dword(dev, PCI_PREF_LIMIT_UPPER32, 0);
		pci_write_config_dword(dev, PCI_PREF_MEMORY_BASE, CLOSED_WINDOW);
	} else {
		pci_write_config_dword(dev, offset, lower_32_bits(address));
		if (barswap_bar_kind(dev, &entry->found, place) == WIDE_BAR)
			pci_write_config_dword(dev, offset + 4, upper_32_bits(address));
	}
}

static void clear_way_to(struct managed *die, int bar, const struct barswap_range *used)
{
	struct managed *entry;
	int place;

	list_for_each_entry(entry, &barswap_managed, link) {
		struct header header;

		if (entry != die && !is_rival(entry, 0, die, bar))
			continue;
		barswap_read_header(entry->dev, &header);
		for (place = 0; place < BARSWAP_RANGES; place++) {
			struct barswap_range own = barswap_range_at(entry, &header, place);

			if (!is_rival(entry, place, die, bar) || !barswap_overlaps(&own, used))
				continue;
			/* A big BAR at 0 spans the registers, so it goes where no CPU reaches. */
			set_place(entry, place, place == entry->big_bar ? -entry->sizes[place] : 0);
		}
	}
}

/*
 * This runs before a driver's probe. Anything else at its registers could feed it any lie, and a
 * notifier cannot refuse a bind. So rule 3 is made to hold. barswapd binds only where it does already.
 */
void barswap_make_safe_to_bind(struct managed *die)
{
	int bar;

	for (bar = 0; bar < PCI_STD_NUM_BARS; bar++) {
		struct barswap_range used = registers_at(die, bar);

		if (used.size)
			clear_way_to(die, bar, &used);
	}
}
