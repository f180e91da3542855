/* SPDX-License-Identifier: GPL-2.0 WITH Linux-syscall-note */
/*
 * The ioctls of /dev/barswap. All need CAP_SYS_ADMIN.
 *
 * barswapd programs the hardware, and then tells the kernel what it did. Under lockdown it cannot,
 * and has the module make each write. Windows and descriptions are then confined to managed dies.
 * Whatever confine.c forbids fails with EPERM.
 */
#ifndef BARSWAP_H
#define BARSWAP_H

#include <linux/ioctl.h>
#include <linux/types.h>

struct barswap_range {
	__u64 start;
	__u64 size;
};

/* These are indices into barswap_device.ranges, where 0 to 5 are the BARs. */
#define BARSWAP_MEMORY_WINDOW	6
#define BARSWAP_PREFETCH_WINDOW	7
#define BARSWAP_RANGES		8

struct barswap_device {
	__u32 domain;
	__u8 bus;
	__u8 devfn;
	__u16 mask;	/* bit N: set ranges[N]; a size of 0 means unassigned */
	struct barswap_range ranges[BARSWAP_RANGES];
};

struct barswap_register {
	__u32 domain;
	__u8 bus;
	__u8 devfn;
	__u16 unused;
	__u32 offset;
	__u32 value;
};

/*
 * Windows of different dies can have the same range, so each has an owner of the caller's choice.
 */
struct barswap_window {
	struct barswap_range range;
	__u64 owner;
};

#define BARSWAP_IOCTL_TYPE 0xb5

/* Sets where the kernel believes a function's BARs and windows are. Devices may share addresses. */
#define BARSWAP_DESCRIBE	_IOW(BARSWAP_IOCTL_TYPE, 0x40, struct barswap_device)
/* Keeps the kernel from placing anything new in a range. Repeating it does nothing. */
#define BARSWAP_RESERVE		_IOW(BARSWAP_IOCTL_TYPE, 0x41, struct barswap_range)
/* Undoes every DESCRIBE and RESERVE, and every MANAGE if the registers are as they were then. */
#define BARSWAP_FORGET		_IO(BARSWAP_IOCTL_TYPE, 0x42)
/* Returns a descriptor that any holder can map, write-combined, with offset 0 at range.start. */
#define BARSWAP_OPEN_WINDOW	_IOW(BARSWAP_IOCTL_TYPE, 0x46, struct barswap_window)
/*
 * Cuts off every window of an owner, whatever the range: from its return, each access gets SIGBUS.
 */
#define BARSWAP_REVOKE		_IOW(BARSWAP_IOCTL_TYPE, 0x47, struct barswap_window)
/* Takes on a die that has no driver, with the bridges above it, or a bridge beside one of those. */
#define BARSWAP_MANAGE		_IOW(BARSWAP_IOCTL_TYPE, 0x48, struct barswap_register)
/* Writes memory decoding, a memory BAR, a memory window, or the size of a resizable big BAR. */
#define BARSWAP_WRITE_CONFIG	_IOW(BARSWAP_IOCTL_TYPE, 0x49, struct barswap_register)
/* Reads the chip id or a strap of an NVIDIA die, by its offset in BAR0. */
#define BARSWAP_READ_STRAP	_IOWR(BARSWAP_IOCTL_TYPE, 0x4a, struct barswap_register)
/* Changes the bits of a strap that set the size of the big BAR. */
#define BARSWAP_WRITE_STRAP	_IOW(BARSWAP_IOCTL_TYPE, 0x4b, struct barswap_register)

#endif
