// SPDX-License-Identifier: GPL-2.0
/* One die: its config space, and the two ways in which its BAR1 changes size. */
#include <linux/bitfield.h>
#include <linux/io.h>

#include "twin.h"

#define SMALL		2

#define PM_CAP		0x60
#define EXP_CAP		0x78
#define REBAR_CAP	0x100
#define WIDE		(PCI_BASE_ADDRESS_MEM_TYPE_64 | PCI_BASE_ADDRESS_MEM_PREFETCH)

/* The capability counts from 1 MiB, and the straps from 64. */
#define REBAR_SIZE(size) ((size) + 6)

static const unsigned int strap_offsets[STRAPS] = { 0x101000, 0x10100c };

static const u32 power_on[PCI_CFG_SPACE_SIZE / 4] = {
	[PCI_COMMAND / 4] = PCI_STATUS_CAP_LIST << 16,
	[PCI_CLASS_REVISION / 4] = 0x030200a1,
	[PCI_BASE_ADDRESS_1 / 4] = WIDE,
	[PCI_BASE_ADDRESS_3 / 4] = WIDE,
	[PCI_CAPABILITY_LIST / 4] = PM_CAP,
	[PCI_INTERRUPT_LINE / 4] = 0x100,
	[PM_CAP / 4] = 3 << 16 | EXP_CAP << 8 | PCI_CAP_ID_PM,
	/* With this and no FLR, the kernel's only way to reset a die is its bus. */
	[(PM_CAP + PCI_PM_CTRL) / 4] = PCI_PM_CTRL_NO_SOFT_RESET,
	[EXP_CAP / 4] = 2 << 16 | PCI_CAP_ID_EXP,
	[(EXP_CAP + PCI_EXP_DEVCAP) / 4] = PCI_EXP_DEVCAP_RBER,
	[(EXP_CAP + PCI_EXP_LNKCAP) / 4] = 0x103,	/* 8 GT/s, x16 */
	[(EXP_CAP + PCI_EXP_LNKCTL) / 4] = 0x103 << 16,
	[(EXP_CAP + PCI_EXP_LNKCAP2) / 4] = 0xe,
};

u64 bar1_size(struct die *die)
{
	return (u64)SZ_64M << die->size;
}

static bool decodes(struct die *die)
{
	return (die->config[PCI_COMMAND / 4] & PCI_COMMAND_MEMORY) &&
	       !(die->config[(PM_CAP + PCI_PM_CTRL) / 4] & PCI_PM_CTRL_STATE_MASK);
}

static u64 wide_bar(struct die *die, int at)
{
	return (u64)die->config[at / 4 + 1] << 32 | (die->config[at / 4] & ~0xf);
}

/* Brings the hidden functions into line with the die's config space. */
static void forward(struct die *die)
{
	u64 bar1 = wide_bar(die, PCI_BASE_ADDRESS_1), bar3 = wide_bar(die, PCI_BASE_ADDRESS_3);
	u64 wanted[FUNCTIONS] = {
		[FN_REGISTERS] = die->config[PCI_BASE_ADDRESS_0 / 4],
		[FN_BAR3] = is_dead(bar3) ? 0 : bar3,
	};
	bool is_shrunk = die->size < die->card->model->size;
	int fn;

	if (die->size >= SMALL)
		wanted[is_dead(bar1) ? FN_ONES : is_shrunk ? FN_SMALL : FN_BIG] = bar1;
	for (fn = FN_REGISTERS; fn < FUNCTIONS; fn++) {
		u64 address = decodes(die) ? wanted[fn] : 0;

		if (address != die->placed[fn])
			qemu_place(die->bus, fn, address);
		die->placed[fn] = address;
	}
}

static void resize(struct die *die, unsigned int size)
{
	die->size = size;
	die->config[PCI_BASE_ADDRESS_1 / 4] &= lower_32_bits(-bar1_size(die)) | WIDE;
	die->config[PCI_BASE_ADDRESS_2 / 4] &= upper_32_bits(-bar1_size(die));
	forward(die);
}

/* What a strap that holds this word adds to BAR1's size. */
static unsigned int share_of(const struct strap *strap, u32 word)
{
	if (strap->override && !(word & strap->override))
		word = strap->first;
	return strap->field ? (word & strap->field) >> __ffs(strap->field) : 0;
}

/* Nothing traps a write to BAR0, so the straps are looked at before each config access. */
void notice_straps(struct die *die)
{
	const struct model *model = die->card->model;
	unsigned int i, size = 0;

	for (i = 0; i < STRAPS && model->straps[i].first; i++) {
		const struct strap *strap = &model->straps[i];
		u32 word = readl(die->registers + strap_offsets[i]);

		if ((word ^ die->straps[i]) & ~(strap->field | strap->override))
			violate(die, OTHER_BITS);
		die->straps[i] = word;
		size += share_of(strap, word);
	}
	if (model->resizable || die->stuck || size == die->size)
		return;
	if (size != SMALL && size != model->size)
		violate(die, ODD_SIZE);
	if (size > die->size && decodes(die) && wide_bar(die, PCI_BASE_ADDRESS_1))
		violate(die, GREW_LIVE);
	resize(die, size);
}

/* The hidden functions must have stopped decoding already. */
void power_up(struct die *die)
{
	const struct model *model = die->card->model;
	int i;

	memcpy(die->config, power_on, sizeof(power_on));
	die->config[PCI_VENDOR_ID / 4] = model->id;
	die->config[PCI_SUBSYSTEM_VENDOR_ID / 4] = model->subsystem;
	memset(die->placed, 0, sizeof(die->placed));
	die->size = model->size;

	writel(model->chip, die->registers);
	for (i = 0; i < STRAPS; i++) {
		/* Each die's differs, so that writing one die's strap to another is noticed. */
		die->straps[i] = model->straps[i].first | (i ? 0 : (die - dies) << 8);
		writel(die->straps[i], die->registers + strap_offsets[i]);
	}
}

static u32 read_extended(struct die *die, int at)
{
	const struct model *model = die->card->model;

	if (!model->resizable)
		return ~0;
	switch (at) {
	case REBAR_CAP:
		return 1 << 16 | PCI_EXT_CAP_ID_REBAR;
	case REBAR_CAP + PCI_REBAR_CAP:
		return GENMASK(REBAR_SIZE(model->size), REBAR_SIZE(SMALL)) << 4;
	case REBAR_CAP + PCI_REBAR_CTRL:
		return FIELD_PREP(PCI_REBAR_CTRL_BAR_IDX, 1) | FIELD_PREP(PCI_REBAR_CTRL_NBAR_MASK, 1) |
		       FIELD_PREP(PCI_REBAR_CTRL_BAR_SIZE, REBAR_SIZE(die->size));
	}
	return 0;
}

static void write_extended(struct die *die, int at, u32 mask, u32 value)
{
	const struct model *model = die->card->model;
	int size = (int)FIELD_GET(PCI_REBAR_CTRL_BAR_SIZE, value) - REBAR_SIZE(0);

	if (!model->resizable || at != REBAR_CAP + PCI_REBAR_CTRL ||
	    !(mask & PCI_REBAR_CTRL_BAR_SIZE) || size == die->size)
		return;
	if (decodes(die))
		violate(die, RESIZED_LIVE);
	if (size < SMALL || size > model->size)
		violate(die, ODD_SIZE);
	else if (!die->stuck)
		resize(die, size);
}

static u32 writable(struct die *die, int at)
{
	switch (at) {
	case PCI_COMMAND:
		return 0x547;
	case PCI_CACHE_LINE_SIZE:
	case PCI_INTERRUPT_LINE:
		return 0xff;
	case PCI_BASE_ADDRESS_0:
		return -SZ_16M;
	case PCI_BASE_ADDRESS_1:
		return lower_32_bits(-bar1_size(die));
	case PCI_BASE_ADDRESS_2:
		return upper_32_bits(-bar1_size(die));
	case PCI_BASE_ADDRESS_3:
		return -SZ_32M;
	case PCI_BASE_ADDRESS_4:
		return ~0;
	case PM_CAP + PCI_PM_CTRL:
		return PCI_PM_CTRL_STATE_MASK;
	case EXP_CAP + PCI_EXP_DEVCTL:
		return 0x7fff;
	}
	return 0;
}

u32 read_die(struct die *die, int at)
{
	notice_straps(die);
	return at < PCI_CFG_SPACE_SIZE ? die->config[at / 4] : read_extended(die, at);
}

/* The mask has the bytes of the word that are written. */
void write_die(struct die *die, int at, u32 mask, u32 value)
{
	notice_straps(die);
	if (at >= PCI_CFG_SPACE_SIZE) {
		write_extended(die, at, mask, value);
		return;
	}
	if (at >= PCI_BASE_ADDRESS_0 && at <= PCI_BASE_ADDRESS_4 && value == ~0 && decodes(die))
		violate(die, SIZED_LIVE);
	mask &= writable(die, at);
	die->config[at / 4] = (die->config[at / 4] & ~mask) | (value & mask);
	forward(die);
}
