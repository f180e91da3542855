/* SPDX-License-Identifier: GPL-2.0 */
/* The ioctls of a die's node, which it has only with habit_ms. Each argument is an address, or unused. */

/* Takes back every page of the node's mappings. */
#define TESTGPU_REVOKE			0x7e00
/* Returns how often the driver's own fault handler has run for this die. */
#define TESTGPU_COUNT_FAULTS		0x7e01
/* Returns 1 if the driver can learn the physical address of a mapped page. */
#define TESTGPU_FOLLOW			0x7e02
/* Copies from the address into this die, and from there to the next page. */
#define TESTGPU_BOUNCE			0x7e03
#define TESTGPU_BOUNCE_BYTES		1024
/* Returns 1 if the die's big BAR can be mapped for a device's DMA. */
#define TESTGPU_MAP_FOR_DMA		0x7e04
/* Gives a mapping the driver's own vm_ops again, long after mmap. */
#define TESTGPU_REPLACE_OPERATIONS	0x7e05

/* A mapping of up to this size is made whole in mmap, and a larger one a page at each fault. */
#define TESTGPU_WHOLE_BYTES		(4 << 20)
