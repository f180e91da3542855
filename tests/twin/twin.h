/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Makes the machine that tests/src/vm/twin starts look like a rig of Tesla K80s. For that guest
 * only. What it copies of the real rig was published by its owner, in dcherrera/Foundry.
 *
 * A die's config space lives here. Its memory is several ivshmem functions, which are put wherever
 * that config space says. They are in slots that lack a function 0, so neither SeaBIOS nor Linux
 * finds them. QEMU's bridges do the routing, so windows are not faked.
 */
#include <linux/pci.h>
#include <linux/sizes.h>

#define MAX_CARDS	8
#define MAX_DIES	(2 * MAX_CARDS)

/* As in tests/src/vm/twin/devices.rs. A view is a die's registers again, always within reach. */
#define PORT(card)	PCI_DEVFN(2 + (card), 0)
#define DOWNSTREAM(side) PCI_DEVFN(8 + 8 * (side), 0)
#define VIEW(die)	PCI_DEVFN(0x10 + (die) / 4, 1 + (die) % 4)
#define DEAD_ONES(n)	PCI_DEVFN(0x14, 1 + (n))	/* Each is 256 MiB of 0xff, read-only. */
#define LOW_ONES(n)	PCI_DEVFN(0x15, 1 + (n))
#define NIC_PORT	PCI_DEVFN(0x1a, 0)
enum { FN_REGISTERS = 1, FN_BIG, FN_SMALL, FN_BAR3, FN_ONES, FUNCTIONS };

#define STRAPS		2

enum violation {
	OTHER_BITS,	/* A strap write changed more than its size field. */
	ODD_SIZE,	/* A strap gave neither 256 MiB nor the full size, or a size is not offered. */
	GREW_LIVE,	/* A strap made BAR1 grow while it had an address and decoded. */
	SIZED_LIVE,	/* A BAR was sized with memory decode on. */
	RESIZED_LIVE,	/* The Resizable BAR capability changed the size with memory decode on. */
	VIOLATIONS
};

struct strap {
	u32 first;		/* At power-on. With 0, the register is plain memory. */
	u32 field;		/* Its share of BAR1's size. */
	u32 override;		/* If there is one, the field counts only while this is set. */
};

/* BAR1's sizes are in the straps' units: 64 MiB << size. */
struct model {
	const char *name;
	u32 id, subsystem, chip;
	unsigned int dies, size;
	struct strap straps[STRAPS];
	bool resizable;
};

struct card {
	const struct model *model;
	u8 up_bus, down_bus;	/* Where the switch's ports are, or 0 if none is in reach. */
	u32 bar;		/* The upstream port's, with nothing behind it. */
};

struct die {
	struct card *card;
	unsigned int side, size, resets;
	u8 bus;
	u32 config[PCI_CFG_SPACE_SIZE / 4], straps[STRAPS];
	u64 placed[FUNCTIONS];	/* A function at 0 does not decode. */
	void __iomem *registers;
	bool stuck;
};

/* board.c */
extern struct card cards[MAX_CARDS];
extern struct die dies[MAX_DIES];
extern unsigned int card_count, die_count;
extern u8 nic_bus;
bool is_dead(u64 address);

/* bus.c. The lock covers all the twin's state. */
extern raw_spinlock_t twin_lock;
extern struct pci_ops twin_ops;
void survey(void);

/* die.c */
u64 bar1_size(struct die *die);
void power_up(struct die *die);
void notice_straps(struct die *die);
u32 read_die(struct die *die, int at);
void write_die(struct die *die, int at, u32 mask, u32 value);

/* models.c */
const struct model *model_named(const char *name);

/* qemu.c */
extern struct pci_ops *qemu_ops;
void qemu_attach(struct pci_bus *root);
u32 qemu_read(u8 bus, unsigned int devfn, int at, int size);
void qemu_write(u8 bus, unsigned int devfn, int at, int size, u32 value);
void qemu_place(u8 bus, unsigned int devfn, u64 address);

/* report.c */
void violate(struct die *die, enum violation kind);
int publish_report(void);
