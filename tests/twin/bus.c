// SPDX-License-Identifier: GPL-2.0
/* The config accessors that the guest's kernel uses in place of its own. */
#include "twin.h"

DEFINE_RAW_SPINLOCK(twin_lock);

static u8 bus_behind(u8 bus, unsigned int devfn)
{
	return qemu_read(bus, devfn, PCI_SECONDARY_BUS, 1);
}

/* Bus numbers are the guest's to change, and a reset clears them. */
void survey(void)
{
	struct die *die;

	for (die = dies; die < dies + die_count; die++) {
		struct card *card = die->card;
		u8 bus = bus_behind(0, PORT(card - cards));

		if (card->model->dies > 1) {
			card->up_bus = bus;
			card->down_bus = bus ? bus_behind(bus, 0) : 0;
			bus = card->down_bus ? bus_behind(card->down_bus, DOWNSTREAM(die->side)) : 0;
		}
		die->bus = bus;
	}
}

/* QEMU resets what it emulates behind this bridge, and the rest is done here. */
static void reset_behind(u8 bus, unsigned int devfn)
{
	struct die *die;

	for (die = dies; die < dies + die_count; die++) {
		struct card *card = die->card;

		if (!bus && devfn == PORT(card - cards))
			card->bar = 0;
		else if (!bus || !(bus == card->up_bus ||
				   (bus == card->down_bus && devfn == DOWNSTREAM(die->side))))
			continue;
		notice_straps(die);
		power_up(die);
		die->resets++;
	}
}

static struct die *die_on(u8 bus)
{
	int i;

	for (i = 0; bus && i < die_count; i++)
		if (dies[i].bus == bus)
			return &dies[i];
	return NULL;
}

static struct card *switch_on(u8 bus)
{
	int i;

	for (i = 0; bus && i < card_count; i++)
		if (cards[i].up_bus == bus || cards[i].down_bus == bus)
			return &cards[i];
	return NULL;
}

/* Whether a config cycle would get there. */
static bool present(u8 bus, unsigned int devfn)
{
	if (die_on(bus))
		return !devfn && qemu_read(bus, FN_REGISTERS, PCI_VENDOR_ID, 4) != ~0;
	return qemu_read(bus, devfn, PCI_VENDOR_ID, 4) != ~0;
}

/* The word that the guest sees, given the one that QEMU has. */
static u32 shown(u8 bus, unsigned int devfn, int at, u32 word)
{
	struct card *card = switch_on(bus);
	struct die *die = die_on(bus);

	if (!present(bus, devfn))
		return ~0;
	if (die)
		return read_die(die, at);
	if (card && at == PCI_VENDOR_ID)
		return 0x874710b5;
	if (card && at == PCI_BASE_ADDRESS_0 && bus == card->up_bus)
		return card->bar;
	if (bus && bus == nic_bus && at == PCI_VENDOR_ID)
		return 0x816810ec;
	if (bus && bus == nic_bus && at == PCI_CLASS_REVISION)
		return PCI_CLASS_NETWORK_ETHERNET << 16;
	return word;
}

static int twin_read(struct pci_bus *bus, unsigned int devfn, int at, int size, u32 *value)
{
	unsigned long flags;
	u32 word = ~0;
	int error;

	raw_spin_lock_irqsave(&twin_lock, flags);
	error = qemu_ops->read(bus, devfn, at & ~3, 4, &word);
	if (!error)
		word = shown(bus->number, devfn, at & ~3, word);
	raw_spin_unlock_irqrestore(&twin_lock, flags);
	*value = (word >> 8 * (at & 3)) & GENMASK(8 * size - 1, 0);
	return error;
}

static int write_locked(struct pci_bus *bus, unsigned int devfn, int at, int size, u32 value)
{
	u32 mask = GENMASK(8 * size - 1, 0) << 8 * (at & 3), written = value << 8 * (at & 3) & mask;
	struct card *card = switch_on(bus->number);
	struct die *die = die_on(bus->number);
	u32 unused;
	int error;

	if (!present(bus->number, devfn))
		return 0;
	if (die) {
		/* This fails where extended config space is out of reach. */
		error = qemu_ops->read(bus, devfn, at, size, &unused);
		if (!error)
			write_die(die, at & ~3, mask, written);
		return error;
	}
	if (card && bus->number == card->up_bus && (at & ~3) == PCI_BASE_ADDRESS_0) {
		card->bar = ((card->bar & ~mask) | written) & -SZ_256K;
		return 0;
	}
	if (at / 4 == PCI_BRIDGE_CONTROL / 4 && (written >> 16 & PCI_BRIDGE_CTL_BUS_RESET))
		reset_behind(bus->number, devfn);
	error = qemu_ops->write(bus, devfn, at, size, value);
	if (at / 4 == PCI_BRIDGE_CONTROL / 4 || at / 4 == PCI_SECONDARY_BUS / 4)
		survey();
	return error;
}

static int twin_write(struct pci_bus *bus, unsigned int devfn, int at, int size, u32 value)
{
	unsigned long flags;
	int error;

	raw_spin_lock_irqsave(&twin_lock, flags);
	error = write_locked(bus, devfn, at, size, value);
	raw_spin_unlock_irqrestore(&twin_lock, flags);
	return error;
}

struct pci_ops twin_ops = { .read = twin_read, .write = twin_write };
