// SPDX-License-Identifier: GPL-2.0
/*
 * The kernel's own accesses to far mappings. They come from any context, so none of this may sleep.
 *
 * A page of a routed die is made present, and stays so until the next hold. For a parked die the
 * other CPUs are held, the die is routed, and the one instruction runs under the trap flag. If that
 * has parked a die which a process has pages of, it was a borrow, and that die is routed again.
 */
#include "internal.h"

#include <linux/kdebug.h>
#include <linux/sched/clock.h>
#include <linux/uaccess.h>

#include <asm/debugreg.h>
#include <asm/trap_pf.h>
#include <asm/trapnr.h>

#define MAX_PRESENT		256
/* An access may straddle two pages. */
#define PAGES_OF_AN_ACCESS	2
/* A string instruction is emulated this much at a time, through a buffer on the stack. */
#define STRING_BYTES		256
/* After this many borrows in quick succession, a die is paged in. */
#define BORROWS_BEFORE_SWAP	8

/* All that follows is under the gates' lock. */
static struct {
	unsigned long pages[MAX_PRESENT + PAGES_OF_AN_ACCESS];
	int count;
	/*
	 * Whether a CPU may have written through one, and so have data in a write-combining buffer.
	 */
	bool is_used;
} present;

/* The access for which the other CPUs are held. */
static struct {
	struct gate *gate;
	u64 began;
	bool was_parked, is_unreachable;
	struct {
		unsigned long *leaf, value;
	} diverted[PAGES_OF_AN_ACCESS];
	int diverted_count;
} visit;

static struct {
	int cpu;
	unsigned long flags;
} step = { .cpu = -1 };

static struct {
	struct gate *gate;
	u64 ended;
	int count;
} streak;

/* A page of ones, and tables that lead every address of a large page to it. */
static unsigned long *ones, *tables_of_ones[2];

/*
 * The fingerprint of an access that cannot be done, and is left to the kernel when it faults again.
 */
static u32 declined;

static void divert_to_ones(unsigned long *leaf, unsigned int level)
{
	visit.diverted[visit.diverted_count].leaf = leaf;
	visit.diverted[visit.diverted_count++].value = *leaf;
	memset(ones, 0xff, PAGE_SIZE);
	if (level == PG_LEVEL_4K)
		WRITE_ONCE(*leaf, tables_of_ones[0][0]);
	else
		WRITE_ONCE(*leaf, __pa(tables_of_ones[level - PG_LEVEL_2M]) | _KERNPG_TABLE);
}

/*
 * A die that cannot be routed is like one that has left the bus: it reads as ones, and takes no
 * write.
 */
static void show_page(unsigned long address)
{
	unsigned int level;
	unsigned long *leaf = (unsigned long *)lookup_address(address, &level);

	if (*leaf & _PAGE_PRESENT)
		return;
	present.pages[present.count++] = address;
	present.is_used = true;
	if (visit.is_unreachable)
		divert_to_ones(leaf, level);
	else
		set_bit(_PAGE_BIT_PRESENT, leaf);
}

static void hide_pages_and_release_others(void)
{
	unsigned int level;

	for (int i = 0; i < present.count; i++)
		clear_bit(_PAGE_BIT_PRESENT, (unsigned long *)lookup_address(present.pages[i], &level));
	release_others(present.pages, present.count);
	present.count = 0;
	present.is_used = false;
}

/* iounmap() flushes its translations before the addresses are used again. */
void forget_kernel_pages(unsigned long start, unsigned long size)
{
	for (int i = present.count - 1; i >= 0; i--)
		if (present.pages[i] - start < size)
			present.pages[i] = present.pages[--present.count];
}

/*
 * Routes a gate for good. User mappings have lost their pages of what it parks, and the interrupt of
 * that TLB shootdown has emptied the write-combining buffers. So only the kernel's pages need a hold.
 */
bool swap_in(struct gate *gate)
{
	bool needs_hold = present.is_used, is_done;
	u64 began;

	if (needs_hold)
		hold_others();
	began = local_clock();
	is_done = route(gate);
	counters.gate_ns += local_clock() - began;
	counters.swaps += is_done;
	if (needs_hold)
		hide_pages_and_release_others();
	return is_done;
}

static void begin_visit(struct gate *gate)
{
	lock_gates();
	if (is_routed(gate) && present.count + PAGES_OF_AN_ACCESS <= MAX_PRESENT)
		return;
	visit.gate = gate;
	visit.began = local_clock();
	visit.was_parked = !is_routed(gate);
	hold_others();
	visit.is_unreachable = !route(gate);
}

static void note_borrow(void)
{
	u64 now = local_clock();
	bool is_quick = visit.began - streak.ended < now - visit.began;

	counters.borrows++;
	streak.count = streak.gate == visit.gate && is_quick ? streak.count + 1 : 1;
	streak.gate = visit.gate;
	streak.ended = now;
	if (streak.count % BORROWS_BEFORE_SWAP == 0)
		page_in_later(visit.gate);
}

static void end_visit(void)
{
	if (are_others_held()) {
		bool was_borrow = route_users_again(visit.gate);

		while (visit.diverted_count) {
			visit.diverted_count--;
			WRITE_ONCE(*visit.diverted[visit.diverted_count].leaf,
				   visit.diverted[visit.diverted_count].value);
		}
		hide_pages_and_release_others();
		if (visit.is_unreachable)
			page_in_later(NULL);
		else if (was_borrow)
			note_borrow();
		else
			counters.swaps += visit.was_parked;
		visit.is_unreachable = false;
	}
	unlock_gates();
}

static void begin_step(struct pt_regs *regs)
{
	step.cpu = smp_processor_id();
	step.flags = regs->flags & (X86_EFLAGS_IF | X86_EFLAGS_TF);
	regs->flags = (regs->flags & ~X86_EFLAGS_IF) | X86_EFLAGS_TF;
}

static bool is_stepping(void)
{
	return READ_ONCE(step.cpu) == raw_smp_processor_id();
}

static void end_step(struct pt_regs *regs)
{
	regs->flags = (regs->flags & ~X86_EFLAGS_TF) | step.flags;
	step.cpu = -1;
	end_visit();
}

static int on_debug_trap(struct notifier_block *block, unsigned long event, void *data)
{
	struct die_args *args = data;
	unsigned long *status = (unsigned long *)args->err;

	if (event != DIE_DEBUG || !is_stepping() || !(*status & DR_STEP))
		return NOTIFY_DONE;
	*status &= ~DR_STEP;
	end_step(args->regs);
	/* A breakpoint may have been hit as well. */
	return *status & DR_TRAP_BITS ? NOTIFY_DONE : NOTIFY_STOP;
}

static void move_elements(void *to, const void *from, unsigned long bytes, int width)
{
	unsigned long count = bytes / width;

#define MOVE(suffix) asm volatile("rep movs" suffix : "+D"(to), "+S"(from), "+c"(count) : : "memory")
	if (width == 8)
		MOVE("q");
	else if (width == 4)
		MOVE("l");
	else if (width == 2)
		MOVE("w");
	else
		MOVE("b");
}

/*
 * The instruction may be a copy_to_user(), whose page fault would have had interrupts on as well.
 */
static bool transfer_user(struct pt_regs *regs, void __user *there, void *buffer, unsigned long bytes,
			  bool is_write)
{
	unsigned long left;

	if (regs->flags & X86_EFLAGS_IF)
		local_irq_enable();
	left = is_write ? _copy_to_user(there, buffer, bytes) : _copy_from_user(buffer, there, bytes);
	local_irq_disable();
	return !left;
}

static bool transfer(struct pt_regs *regs, unsigned long address, void *buffer, unsigned long bytes,
		     int width, bool is_write)
{
	struct gate *gate = gate_of_kernel_range(address, bytes);
	void *there = (void *)address;

	if (address < TASK_SIZE_MAX)
		return transfer_user(regs, (void __user *)address, buffer, bytes, is_write);
	if (!gate && is_write)
		return !gate_of_kernel_range(address, 1) && memcpy(there, buffer, bytes);
	if (!gate)
		return !gate_of_kernel_range(address, 1) && !copy_from_kernel_nofault(buffer, there, bytes);
	begin_visit(gate);
	show_page(address);
	show_page(address + bytes - 1);
	move_elements(is_write ? there : buffer, is_write ? buffer : there, bytes, width);
	end_visit();
	return true;
}

/* Stepping would cost a borrow for each element, and the other operand may be in a rival. */
static noinline void run_string(struct pt_regs *regs, const struct string_instruction *instruction)
{
	u8 buffer[2 * STRING_BYTES];

	if (!emulate_string(regs, instruction, buffer, min_t(unsigned long, STRING_BYTES, string_room(regs)),
			    transfer))
		WRITE_ONCE(declined, fingerprint(regs));
}

static bool is_far_fault(int trap, unsigned long code, unsigned long address)
{
	return trap == X86_TRAP_PF && !(code & (X86_PF_USER | X86_PF_PROT | X86_PF_INSTR)) &&
	       gate_of_kernel_range(address, 1);
}

/* An NMI may have interrupted the holder of the gates' lock, so a fault in one is left to oops. */
bool is_our_exception(struct pt_regs *regs, int trap, unsigned long code, unsigned long address)
{
	u32 marked = READ_ONCE(declined);

	if (in_nmi())
		return false;
	if (is_stepping())
		return true;
	if (!is_far_fault(trap, code, address))
		return false;
	return !marked || marked != fingerprint(regs) || cmpxchg(&declined, marked, 0) != marked;
}

/* The stepped instruction has straddled two pages, or has a fault that is none of ours. */
static void handle_during_step(struct pt_regs *regs, int trap, unsigned long code, unsigned long address)
{
	if (is_far_fault(trap, code, address) && gate_of_kernel_range(address, 1) == visit.gate &&
	    present.count < ARRAY_SIZE(present.pages) && visit.diverted_count < PAGES_OF_AN_ACCESS) {
		show_page(address);
		return;
	}
	end_step(regs);
	WRITE_ONCE(declined, fingerprint(regs));
}

/*
 * This runs in place of fixup_exception(), with interrupts off. It returns 1 to have the
 * instruction run again.
 */
int handle_exception(struct pt_regs *regs, int trap, unsigned long code, unsigned long address)
{
	struct gate *gate = gate_of_kernel_range(address, 1);
	struct string_instruction instruction;
	bool is_string;

	if (is_stepping()) {
		handle_during_step(regs, trap, code, address);
		return 1;
	}
	if (!gate)
		return 1;
	is_string = decode_string((u8 *)regs->ip, &instruction);
	if (is_string && !is_routed(gate)) {
		run_string(regs, &instruction);
		return 1;
	}
	begin_visit(gate);
	show_page(address);
	if (are_others_held() && !is_string)
		begin_step(regs);
	else
		end_visit();
	return 1;
}

static struct notifier_block step_notifier = { .notifier_call = on_debug_trap, .priority = INT_MAX };

int register_stepping(void)
{
	int error;

	ones = (unsigned long *)__get_free_pages(GFP_KERNEL, 2);
	if (!ones)
		return -ENOMEM;
	tables_of_ones[0] = ones + PTRS_PER_PTE;
	tables_of_ones[1] = ones + 2 * PTRS_PER_PTE;
	for (int i = 0; i < PTRS_PER_PTE; i++) {
		tables_of_ones[0][i] = __pa(ones) | pgprot_val(PAGE_KERNEL) | _PAGE_GLOBAL;
		tables_of_ones[1][i] = __pa(tables_of_ones[0]) | _KERNPG_TABLE;
	}
	error = register_die_notifier(&step_notifier);
	if (error)
		free_pages((unsigned long)ones, 2);
	return error;
}

void unregister_stepping(void)
{
	unregister_die_notifier(&step_notifier);
	free_pages((unsigned long)ones, 2);
}
