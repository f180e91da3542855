// SPDX-License-Identifier: GPL-2.0
/* A process's page fault on a far mapping, and the accesses that no swap could ever satisfy. */
#include "internal.h"

#include <linux/hash.h>
#include <linux/sched/signal.h>
#include <linux/sched/task_stack.h>
#include <linux/slab.h>
#include <linux/uaccess.h>

#define STRING_BYTES	SZ_1M
/* An access that has gone back and forth between two rivals this often needs both at once. */
#define MAX_TURNS	32
#define HISTORY_BITS	8

/*
 * A thread's last fault on a parked die. Threads that share an entry only make each other forget.
 */
static struct history {
	u32 fingerprint;
	struct gate *gate;
	unsigned long address;
	int turns;
} histories[1 << HISTORY_BITS];

enum progress { ADVANCING, LOST_ITS_TURN, BETWEEN_RIVALS, HOPELESS };

/*
 * In a system call the registers are those of the call, which may well use two rivals one after the
 * other. So there only an access counts that straddles their two mappings.
 */
static enum progress note_fault(struct vm_fault *fault, struct gate *gate)
{
	struct history *history = &histories[hash_32(current->pid, HISTORY_BITS)];
	struct history last = *history;
	bool is_next_page = abs((long)(fault->address - last.address)) == PAGE_SIZE;

	*history = (struct history){ fingerprint(task_pt_regs(current)), gate, fault->address };
	if (history->fingerprint != last.fingerprint)
		return ADVANCING;
	if (last.address == fault->address) {
		history->turns = last.turns;
		return LOST_ITS_TURN;
	}
	if (!exclude_each_other(gate, last.gate) || !((fault->flags & FAULT_FLAG_USER) || is_next_page))
		return ADVANCING;
	if (last.turns == MAX_TURNS)
		return HOPELESS;
	history->turns = last.turns + 1;
	return BETWEEN_RIVALS;
}

static bool transfer(struct pt_regs *regs, unsigned long address, void *buffer, unsigned long bytes,
		     int width, bool is_write)
{
	void __user *there = (void __user *)address;

	return !(is_write ? copy_to_user(there, buffer, bytes) : copy_from_user(buffer, there, bytes));
}

static bool is_string(struct vm_fault *fault, struct string_instruction *instruction)
{
	struct pt_regs *regs = task_pt_regs(current);
	u8 code[LONGEST_STRING_INSTRUCTION] = {};

	if (!(fault->flags & FAULT_FLAG_USER) || !user_64bit_mode(regs))
		return false;
	/* A byte at a time, since the code may end with its page. */
	for (int at = 0; at < sizeof(code); at++)
		if (copy_from_user_nofault(&code[at], (void __user *)regs->ip + at, 1))
			break;
	return decode_string(code, instruction);
}

/* Its copies fault in their turn, so the mmap lock is dropped, and the VMA is out of bounds. */
static vm_fault_t run_string(struct vm_fault *fault, const struct string_instruction *instruction)
{
	struct pt_regs *regs = task_pt_regs(current);
	u8 *buffer = kvmalloc(2 * STRING_BYTES, GFP_KERNEL);

	if (!buffer)
		return VM_FAULT_OOM;
	/* The VMA may go meanwhile, and with it what keeps this module loaded. */
	__module_get(THIS_MODULE);
	mmap_read_unlock(fault->vma->vm_mm);
	if (!emulate_string(regs, instruction, buffer, STRING_BYTES, transfer) &&
	    !emulate_string(regs, instruction, buffer, string_room(regs), transfer))
		force_sig(SIGBUS);
	kvfree(buffer);
	module_put(THIS_MODULE);
	return VM_FAULT_NOPAGE | VM_FAULT_COMPLETED;
}

static vm_fault_t result_of(int error)
{
	if (error == -ENOMEM)
		return VM_FAULT_OOM;
	return error == -EIO ? VM_FAULT_SIGBUS : VM_FAULT_NOPAGE;
}

static vm_fault_t swap_for(struct vm_fault *fault, struct gate *gate, enum progress progress)
{
	struct string_instruction instruction;
	int error;

	if (progress == HOPELESS) {
		pr_warn_ratelimited("%s[%d] has one access that needs two dies which share a slot\n",
				    current->comm, current->pid);
		counters.refusals++;
		return VM_FAULT_SIGBUS;
	}
	if (progress == BETWEEN_RIVALS && is_string(fault, &instruction))
		return run_string(fault, &instruction);

	error = page_in(gate, progress == LOST_ITS_TURN);
	/* The thread is about to die, and in a system call would only fault again. */
	if (error == -EINTR)
		return VM_FAULT_SIGBUS;
	/* The driver may have revoked the page during the wait. */
	if (!error && gate_of_page(fault->vma, fault->pgoff) == gate)
		error = make_present(fault->vma, fault->pgoff);
	end_page_in();
	return result_of(error);
}

/* Returns 0 if the shadow lacks the page. */
static vm_fault_t fault_from_shadow(struct vm_fault *fault)
{
	enum progress progress = ADVANCING;
	struct gate *gate;
	int error = 0;

	lock_shadows();
	gate = gate_of_page(fault->vma, fault->pgoff);
	if (gate) {
		counters.faults++;
		error = make_present(fault->vma, fault->pgoff);
	}
	if (error == -EAGAIN)
		progress = note_fault(fault, gate);
	unlock_shadows();

	if (!gate)
		return 0;
	return error == -EAGAIN ? swap_for(fault, gate, progress) : result_of(error);
}

vm_fault_t shadow_fault(struct vm_fault *fault)
{
	vm_fault_t result = fault_from_shadow(fault);

	if (result)
		return result;
	result = ask_driver(fault);
	/* The driver has dropped its locks by now, and going on saves a second fault. */
	return result == VM_FAULT_NOPAGE ? fault_from_shadow(fault) ?: result : result;
}
