/* SPDX-License-Identifier: GPL-2.0 WITH Linux-syscall-note */
/*
 * The ioctls of /dev/barswap-paging. All need CAP_SYS_ADMIN, and all functions are in PCI domain 0.
 *
 * barswapd sets the hardware up and checks it. The module then writes only the values in the table.
 */
#ifndef BARSWAP_PAGING_H
#define BARSWAP_PAGING_H

#include <linux/ioctl.h>
#include <linux/types.h>

#define BARSWAP_MAX_BRIDGES	512
#define BARSWAP_MAX_BARS	512

/* The prefetchable window of a bridge that has a paged BAR behind it. */
struct barswap_paged_bridge {
	__u8 bus;
	__u8 devfn;
	__u16 unused;
	__u32 low;		/* the address bits of register 0x24 */
	__u32 base_upper;	/* register 0x28 */
	__u32 open;		/* register 0x2c */
	__u32 closed;		/* the same as `open` if the window must never close */
};

struct barswap_paged_bar {
	__u8 bus;
	__u8 devfn;
	__u8 unused[6];
	__u64 real;	/* what the BAR holds */
	__u64 far;	/* what the kernel is told, beyond the CPU's limit */
	__u64 size;
};

struct barswap_page_table {
	__u32 bridge_count;
	__u32 bar_count;
	__u64 bridges;	/* a pointer to them, each after the one above it */
	__u64 bars;	/* a pointer to them, in the order of their far addresses */
};

/* Totals since paging began. */
struct barswap_paging_counters {
	__u64 swaps;		/* a die was routed, and stayed so */
	__u64 borrows;		/* a die was routed for one access by the kernel */
	__u64 faults;
	__u64 failures;		/* a gate did not read back */
	__u64 refusals;		/* something was asked that paging cannot make safe */
	__u64 gate_ns;		/* the time of the swaps' config accesses */
	__u64 own_ns;		/* the rest of their time, without waiting in the queue */
};

#define BARSWAP_PAGING_IOCTL_TYPE 0xb5

/* Proves that paging works, and begins it. Repeating it with the same table does nothing. */
#define BARSWAP_START_PAGING	_IOW(BARSWAP_PAGING_IOCTL_TYPE, 0x60, struct barswap_page_table)
/*
 * Fails with EBUSY while a paged function has a driver, or the kernel has one of its BARs mapped.
 */
#define BARSWAP_STOP_PAGING	_IO(BARSWAP_PAGING_IOCTL_TYPE, 0x61)
#define BARSWAP_COUNT_PAGING	_IOR(BARSWAP_PAGING_IOCTL_TYPE, 0x62, struct barswap_paging_counters)

#endif
