// SPDX-License-Identifier: GPL-2.0
/*
 * Holding every other CPU still while the gates differ from what its page tables say.
 *
 * It takes an NMI, because another CPU may be spinning on a driver's lock with interrupts off.
 */
#include "internal.h"

#include <linux/sched/clock.h>

#include <asm/apic.h>
#include <asm/nmi.h>

#define ANSWER_LIMIT_NS (30 * NSEC_PER_SEC)

enum { FREE, ASKED, HELD, RELEASED };
static DEFINE_PER_CPU(int, hold_state);

static struct cpumask others;
static bool is_holding;
static const unsigned long *stale_pages;
static int stale_count;

/* The kernel's far pages are global, so INVLPG drops them whichever PCID they were loaded under. */
static void flush_stale_pages(void)
{
	for (int i = 0; i < stale_count; i++)
		asm volatile("invlpg (%0)" : : "r"(stale_pages[i]) : "memory");
}

static int on_nmi(unsigned int type, struct pt_regs *regs)
{
	int *state = this_cpu_ptr(&hold_state);

	if (READ_ONCE(*state) != ASKED)
		return NMI_DONE;
	/*
	 * This sends what is in the CPU's write-combining buffers, while its die is still routed.
	 */
	mb();
	if (cmpxchg(state, ASKED, HELD) != ASKED)
		return NMI_HANDLED;
	while (smp_load_acquire(state) == HELD)
		cpu_relax();
	flush_stale_pages();
	smp_store_release(state, FREE);
	return NMI_HANDLED;
}

/* Whatever this returns, release_others() must follow. */
bool try_to_hold_others(void)
{
	u64 limit = local_clock() + ANSWER_LIMIT_NS;
	int cpu;

	is_holding = true;
	cpumask_andnot(&others, cpu_online_mask, cpumask_of(smp_processor_id()));
	if (cpumask_empty(&others))
		return true;
	for_each_cpu(cpu, &others)
		WRITE_ONCE(per_cpu(hold_state, cpu), ASKED);
	mb();
	apic->send_IPI_mask(&others, NMI_VECTOR);
	for_each_cpu(cpu, &others) {
		while (smp_load_acquire(&per_cpu(hold_state, cpu)) != HELD) {
			if (local_clock() > limit)
				return false;
			cpu_relax();
		}
	}
	return true;
}

/* The access can neither go on nor fail, and a CPU that ignores an NMI is lost anyway. */
void hold_others(void)
{
	if (!try_to_hold_others())
		panic("barswap_paging: a CPU does not answer an NMI");
}

bool are_others_held(void)
{
	return is_holding;
}

/* Every CPU, this one too, drops its translations of these pages first. */
void release_others(const unsigned long *pages, int count)
{
	int cpu;

	stale_pages = pages;
	stale_count = count;
	flush_stale_pages();
	for_each_cpu(cpu, &others)
		if (cmpxchg(&per_cpu(hold_state, cpu), ASKED, FREE) == HELD)
			smp_store_release(&per_cpu(hold_state, cpu), RELEASED);
	for_each_cpu(cpu, &others)
		while (smp_load_acquire(&per_cpu(hold_state, cpu)) != FREE)
			cpu_relax();
	is_holding = false;
}

int register_hold(void)
{
	return register_nmi_handler(NMI_LOCAL, on_nmi, 0, KBUILD_MODNAME);
}

void unregister_hold(void)
{
	unregister_nmi_handler(NMI_LOCAL, KBUILD_MODNAME);
}
