// SPDX-License-Identifier: GPL-2.0
/* The writes that barswapd cannot make itself under lockdown. */
#include <linux/io.h>

#include "managed.h"

/* Offsets in an NVIDIA die's BAR0, and the bits of each strap that set the size of BAR1. */
#define CHIP_ID			0
#define FIRST_STRAP		0x101000
#define SECOND_STRAP		0x10100c
#define FIRST_STRAP_BITS	(BIT(31) | GENMASK(17, 14))
#define SECOND_STRAP_BITS	(BIT(31) | GENMASK(22, 20))

/* The size field of a Resizable BAR control register, which older kernels know one bit less of. */
#define RESIZE_BITS		GENMASK(13, 8)

static bool is_writable(struct managed *entry, u32 offset)
{
	struct pci_dev *dev = entry->dev;
	enum bar_kind kind;

	if (offset < PCI_BASE_ADDRESS_0 || offset % 4)
		return false;
	if (pci_is_bridge(dev) && offset >= PCI_MEMORY_BASE)
		return offset <= PCI_PREF_LIMIT_UPPER32;
	kind = barswap_bar_kind(dev, &entry->found, WORD_AT(offset));
	return kind != NOT_A_BAR && kind != IO_BAR && !pci_is_root_bus(dev->bus);
}

static void begin_resize(struct managed *entry, const struct header *header)
{
	struct barswap_range range = barswap_range_at(entry, header, entry->big_bar);

	barswap_revoke_range(&range);
	entry->is_resized = true;
}

static bool controls_big_bar(struct managed *entry, u32 offset)
{
	int i, start = pci_find_ext_capability(entry->dev, PCI_EXT_CAP_ID_REBAR);
	u32 first, control;

	if (!start)
		return false;
	pci_read_config_dword(entry->dev, start + PCI_REBAR_CTRL, &first);
	for (i = 0; i < (first & PCI_REBAR_CTRL_NBAR_MASK) >> PCI_REBAR_CTRL_NBAR_SHIFT; i++) {
		if (offset != start + PCI_REBAR_CTRL + 8 * i)
			continue;
		pci_read_config_dword(entry->dev, offset, &control);
		return (control & PCI_REBAR_CTRL_BAR_IDX) == entry->big_bar;
	}
	return false;
}

static int resize(struct managed *entry, const struct header *header, u32 offset, u32 value)
{
	u32 old;

	if (!controls_big_bar(entry, offset))
		return -EPERM;
	pci_read_config_dword(entry->dev, offset, &old);
	if ((old ^ value) & ~RESIZE_BITS)
		return -EPERM;
	if (entry->is_driven || barswap_decodes(header))
		return -EBUSY;
	begin_resize(entry, header);
	return pcibios_err_to_errno(pci_write_config_dword(entry->dev, offset, value));
}

/* The BARs of a die that has a driver can only be put back where that driver has them. */
static bool is_where_the_driver_has_it(struct managed *entry, u32 offset, u32 value)
{
	int bar = WORD_AT(offset);

	if (barswap_bar_kind(entry->dev, &entry->found, bar) == UPPER_HALF)
		return value == upper_32_bits(barswap_resource(entry->dev, bar - 1).start);
	return (value & PCI_BASE_ADDRESS_MEM_MASK) ==
	       lower_32_bits(barswap_resource(entry->dev, bar).start);
}

static int write_address(struct managed *entry, const struct header *old, u32 offset, u32 value)
{
	struct pci_dev *dev = entry->dev;
	struct header new = *old;
	int error;

	if (!is_writable(entry, offset) ||
	    (entry->is_driven && !is_where_the_driver_has_it(entry, offset, value)))
		return -EPERM;
	new.words[WORD_AT(offset)] = value;
	error = barswap_check_header(entry, old, &new);
	if (error)
		return error;
	barswap_revoke_unsafe(entry, &new);
	error = pcibios_err_to_errno(pci_write_config_dword(dev, offset, value));
	if (error)
		return error;

	/*
	 * A register that lacks some address bits holds another address than the one just checked.
	 */
	pci_read_config_dword(dev, offset, &new.words[WORD_AT(offset)]);
	if (new.words[WORD_AT(offset)] == value)
		return 0;
	barswap_revoke_unsafe(entry, &new);
	error = barswap_check_header(entry, old, &new);
	if (error)
		pci_write_config_dword(dev, offset, old->words[WORD_AT(offset)]);
	return error;
}

int barswap_write_config(struct pci_dev *dev, u32 offset, u32 value)
{
	struct managed *entry = barswap_find_managed(dev);
	struct header old, new;

	if (!entry)
		return -EPERM;
	barswap_read_header(dev, &old);
	if (offset >= PCI_CFG_SPACE_SIZE)
		return resize(entry, &old, offset, value);
	if (offset != PCI_COMMAND)
		return write_address(entry, &old, offset, value);
	if ((old.command ^ value) & ~PCI_COMMAND_MEMORY)
		return -EPERM;
	new = old;
	new.command = value;
	return barswap_check_header(entry, &old, &new) ?:
	       pcibios_err_to_errno(pci_write_config_word(dev, offset, value));
}

static u32 strap_bits(u32 offset)
{
	if (offset == FIRST_STRAP)
		return FIRST_STRAP_BITS;
	return offset == SECOND_STRAP ? SECOND_STRAP_BITS : 0;
}

static int change_strap(struct managed *entry, const struct header *header, void __iomem *word,
			u32 offset, u32 value)
{
	if (!strap_bits(offset) || ((readl(word) ^ value) & ~strap_bits(offset)))
		return -EPERM;
	if (entry->is_driven)
		return -EBUSY;
	begin_resize(entry, header);
	writel(value, word);
	return 0;
}

int barswap_access_strap(struct pci_dev *dev, u32 offset, u32 *value, bool is_write)
{
	struct managed *entry = barswap_find_managed(dev);
	struct barswap_range registers;
	struct header header;
	void __iomem *word;
	int error = 0;

	if (!entry || dev->vendor != PCI_VENDOR_ID_NVIDIA || entry->big_bar <= 0 ||
	    (offset != CHIP_ID && !strap_bits(offset)))
		return -EPERM;
	barswap_read_header(dev, &header);
	registers = barswap_range_at(entry, &header, 0);
	if (registers.size <= offset || barswap_check_range(&registers, PAGE_SIZE) ||
	    barswap_is_foreign(&registers, NULL))
		return -EPERM;
	/* A read gets what silence gives, and a write must not land in something else. */
	if (!barswap_leads_only_to(entry, 0, &registers)) {
		*value = ~0;
		return is_write ? -EIO : 0;
	}
	word = ioremap(registers.start + offset, sizeof(*value));
	if (!word)
		return -ENOMEM;
	if (is_write)
		error = change_strap(entry, &header, word, offset, *value);
	else
		*value = readl(word);
	iounmap(word);
	return error;
}
