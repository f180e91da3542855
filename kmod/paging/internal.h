/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Many BARs share one real address, and the kernel is told a far address for each. This module takes
 * over the calls that map a far address, and makes a page present only while its die is routed.
 *
 * A gate is a bridge whose window one write opens or closes. Two gates are rivals if they are on one
 * bus and their windows overlap. A BAR is routed while every gate above it is open.
 *
 * Locks, outermost first: a process's mmap lock, the queue, the shadows' lock, a file's mapping
 * lock, the gates' lock.
 */
#ifndef BARSWAP_PAGING_INTERNAL_H
#define BARSWAP_PAGING_INTERNAL_H

#undef pr_fmt
#define pr_fmt(text) KBUILD_MODNAME ": " text

#include <linux/io.h>
#include <linux/mm.h>
#include <linux/module.h>
#include <linux/pci.h>

#include "barswap_paging.h"

#ifndef BARSWAP_HAS_FAULT_COMPLETED
#error "barswap's paging module needs Linux 6.0 or later"
#endif
#if !defined(CONFIG_DYNAMIC_FTRACE_WITH_REGS) || !defined(CONFIG_UPROBES)
#error "barswap's paging module needs CONFIG_DYNAMIC_FTRACE_WITH_REGS and CONFIG_UPROBES"
#endif

/* The memory types, as Linux sets up the first four entries of the PAT. */
#define CACHE_BITS	(_PAGE_PCD | _PAGE_PWT)
#define UNCACHED	CACHE_BITS
#define UNCACHED_MINUS	_PAGE_PCD
#define WRITE_COMBINED	_PAGE_PWT

/* A cached line would be written back to whichever die has the slot then. */
static inline unsigned long uncached_type(unsigned long protection)
{
	if ((protection & _PAGE_PAT) || !(protection & CACHE_BITS))
		return UNCACHED_MINUS;
	return protection & CACHE_BITS;
}

/* These are the address bits of register 0x24. */
#define WINDOW_ADDRESS_BITS 0xfff0fff0

enum gate_state { GATE_CLOSED, GATE_OPEN, GATE_UNKNOWN };

/* A bridge that must never close is a gate too, with no rival. */
struct gate {
	struct barswap_paged_bridge given;
	struct pci_dev *dev;
	struct pci_dev *below;	/* any paged function behind it */
	struct gate *above;
	u64 first, last;	/* of its open window */

	/* These two change under the gates' lock. */
	enum gate_state state;
	unsigned int users;	/* the user mappings behind it that have pages present */
};

struct bar {
	struct barswap_paged_bar given;
	struct pci_dev *dev;
	struct gate *gate;	/* the nearest */
};

/* table.c */
extern struct gate gates[BARSWAP_MAX_BRIDGES];
extern struct bar bars[BARSWAP_MAX_BARS];
extern int gate_count, bar_count;
extern struct barswap_paging_counters counters;

#define for_each_gate(gate) for (gate = gates; gate < gates + gate_count; gate++)
#define for_each_bar(bar) for (bar = bars; bar < bars + bar_count; bar++)

int take_table(const struct barswap_page_table *table);
int compare_table(const struct barswap_page_table *table);
void drop_table(void);
bool are_rivals(const struct gate *a, const struct gate *b);
bool exclude_each_other(const struct gate *a, const struct gate *b);
bool is_far(u64 address);
bool is_in_a_slot(u64 address, u64 size);
struct bar *bar_at(u64 far, u64 size);

/* hold.c. All but the first two need the gates' lock. */
int register_hold(void);
void unregister_hold(void);
bool try_to_hold_others(void);
void hold_others(void);
bool are_others_held(void);
void release_others(const unsigned long *stale_pages, int count);

/* gates.c. The lock needs interrupts off, and the rest need the lock. */
void lock_gates(void);
void unlock_gates(void);
bool is_routed(const struct gate *gate);
bool route(struct gate *gate);
bool route_users_again(struct gate *borrower);
void count_users(struct gate *gate, int change);
int check_ports(void);
/* This one needs no lock. */
void report_failed_gate(void);

/* pins.c */
extern struct pci_ops *plain_config;
int pin_windows(void);
void unpin_windows(void);

/* kernel_maps.c */
void __iomem *map_far(u64 far, unsigned long size, unsigned long cache);
void unmap_far(volatile void __iomem *address);
struct gate *gate_of_kernel_range(unsigned long address, unsigned long size);
int forbid_kernel_maps(void);
void allow_kernel_maps(void);

/* kernel_access.c */
int register_stepping(void);
void unregister_stepping(void);
bool is_our_exception(struct pt_regs *regs, int trap, unsigned long code, unsigned long address);
int handle_exception(struct pt_regs *regs, int trap, unsigned long code, unsigned long address);
/* These two need the gates' lock. */
bool swap_in(struct gate *gate);
void forget_kernel_pages(unsigned long start, unsigned long size);

/* strings.c */
#define LONGEST_STRING_INSTRUCTION 6

struct string_instruction {
	u8 opcode, length, width, repeat;
};

/* Copies between an operand and a buffer, `width` bytes at a time. */
typedef bool transfer_fn(struct pt_regs *regs, unsigned long address, void *buffer,
			 unsigned long bytes, int width, bool is_write);

bool decode_string(const u8 *code, struct string_instruction *instruction);
unsigned long string_room(const struct pt_regs *regs);
bool emulate_string(struct pt_regs *regs, const struct string_instruction *instruction,
		    u8 *buffer, unsigned long size, transfer_fn *transfer);
u32 fingerprint(const struct pt_regs *regs);

/* extents.c */
struct extent {
	struct rb_node node;
	pgoff_t first, last, subtree_last;
	unsigned long first_pfn;	/* the real one */
	unsigned long cache;
};

struct extent *next_extent(struct rb_root_cached *extents, struct extent *after, pgoff_t first, pgoff_t last);
struct extent *extent_at(struct rb_root_cached *extents, pgoff_t page);
void add_extent(struct rb_root_cached *extents, const struct extent *new);
void remove_extents(struct rb_root_cached *extents, pgoff_t first, pgoff_t last);
void copy_extents(struct rb_root_cached *to, struct rb_root_cached *from, long shift);

/* shadows.c */
void lock_shadows(void);
void unlock_shadows(void);
bool holds_shadows_lock(void);
bool is_shadows_lock_wanted(void);
bool is_shadowed(struct vm_area_struct *vma);
bool has_shadows(struct address_space *mapping);
bool awaits_adoption(struct vm_area_struct *vma);
int adopt_after_mmap(struct vm_area_struct *vma);
int remap_far(struct vm_area_struct *vma, unsigned long address, unsigned long pfn,
	      unsigned long size, pgprot_t protection);
vm_fault_t insert_far(struct vm_area_struct *vma, unsigned long address, unsigned long pfn,
		      pgprot_t protection);
void revoke_in_mapping(struct address_space *mapping, loff_t start, loff_t length, int even_cows);
void revoke_in_vma(struct vm_area_struct *vma, unsigned long address, unsigned long size);
vm_fault_t ask_driver(struct vm_fault *fault);
/* These four need the shadows' lock. */
struct gate *gate_of_page(struct vm_area_struct *vma, pgoff_t page);
int make_present(struct vm_area_struct *vma, pgoff_t page);
void evict_for(struct gate *gate);
void revoke_every_shadow(void);

/* queue.c */
int page_in(struct gate *gate, bool is_owed);
void end_page_in(void);
void page_in_later(struct gate *gate);
void empty_queue(void);

/* fault.c */
vm_fault_t shadow_fault(struct vm_fault *fault);

/* hooks.c */
int attach_hooks(void);
void detach_hooks(void);

/* proof.c */
int prove_paging(struct file *control);
int map_for_proof(struct file *control, struct vm_area_struct *vma);

#endif
