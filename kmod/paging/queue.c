// SPDX-License-Identifier: GPL-2.0
/*
 * Taking turns. Threads that need a parked die are served in the order in which they came.
 *
 * The last winner has a tenure, or two threads could evict each other before either has run. It is
 * twice what its swap took, so that swaps take a third of the time at most, and ends early if the
 * winner falls asleep or asks for another die.
 */
#include "internal.h"

#include <linux/delay.h>
#include <linux/irq_work.h>
#include <linux/sched/clock.h>
#include <linux/semaphore.h>

#define LEAST_TENURE_NS		(200 * NSEC_PER_USEC)
#define LONGEST_TENURE_NS	(10 * NSEC_PER_MSEC)
/* The others wait this long for a winner that has yet to get a CPU. */
#define PATIENCE_NS		NSEC_PER_SEC
#define LOOKS_A_TENURE		4

struct tenure {
	/* This is NULL if the die was paged in for the kernel. */
	struct task_struct *winner;
	u64 began, length;
	/*
	 * Whether the winner lost its last turn before it had run. Only its time on a CPU counts
	 * then.
	 */
	bool is_owed;
};

/* Unlike a mutex, it lets nobody pass. Its holder owns the tenures. */
static struct semaphore queue = __SEMAPHORE_INITIALIZER(queue, 1);
static struct tenure tenures[BARSWAP_MAX_BRIDGES];

/* What the head of the queue is doing. */
static struct {
	struct gate *gate;
	u64 began, gate_ns;
	bool is_owed, has_swapped;
} turn;

static struct gate *wanted_by_kernel;

static void end_tenure(struct tenure *tenure)
{
	if (tenure->winner)
		put_task_struct(tenure->winner);
	*tenure = (struct tenure){};
}

static void wait_for_tenure(struct tenure *tenure)
{
	struct task_struct *winner = tenure->winner;
	u64 look = tenure->length / LOOKS_A_TENURE, served = 0;

	while (!winner || (winner != current && task_is_running(winner))) {
		u64 passed = ktime_get_ns() - tenure->began;
		u64 had_run = winner ? READ_ONCE(winner->se.sum_exec_runtime) : 0;

		if (passed >= PATIENCE_NS || (tenure->is_owed ? served : passed) >= tenure->length)
			break;
		usleep_range(look / NSEC_PER_USEC, 2 * look / NSEC_PER_USEC);
		if (winner && (READ_ONCE(winner->on_cpu) || READ_ONCE(winner->se.sum_exec_runtime) != had_run))
			served += look;
	}
	end_tenure(tenure);
}

/*
 * Waits for its turn, and routes a gate. It then holds the shadows' lock, and counts as a user of the
 * gate, until end_page_in(). That must follow any result but EINTR.
 */
int page_in(struct gate *gate, bool is_owed)
{
	struct gate *other;
	bool is_done;

	if (down_killable(&queue))
		return -EINTR;
	for_each_gate(other)
		if (tenures[other - gates].length && exclude_each_other(gate, other))
			wait_for_tenure(&tenures[other - gates]);

	lock_shadows();
	turn = (typeof(turn)){ .began = ktime_get_ns(), .gate_ns = counters.gate_ns, .is_owed = is_owed };
	if (gate >= gates + gate_count)
		return -ENODEV;
	evict_for(gate);

	local_irq_disable();
	lock_gates();
	turn.has_swapped = !is_routed(gate);
	is_done = !turn.has_swapped || swap_in(gate);
	if (is_done) {
		turn.gate = gate;
		count_users(gate, 1);
	}
	unlock_gates();
	local_irq_enable();
	return is_done ? 0 : -EIO;
}

static void begin_tenure(void)
{
	struct tenure *tenure = &tenures[turn.gate - gates];
	u64 now = ktime_get_ns(), took = now - turn.began;

	if (turn.has_swapped)
		counters.own_ns += took - min(took, counters.gate_ns - turn.gate_ns);
	else if (!turn.is_owed)
		return;
	end_tenure(tenure);
	*tenure = (struct tenure){
		.winner = current->flags & PF_KTHREAD ? NULL : get_task_struct(current),
		.began = now,
		.length = clamp_t(u64, 2 * took, LEAST_TENURE_NS, LONGEST_TENURE_NS),
		.is_owed = turn.is_owed && !(current->flags & PF_KTHREAD),
	};
}

void end_page_in(void)
{
	if (turn.gate) {
		local_irq_disable();
		lock_gates();
		count_users(turn.gate, -1);
		unlock_gates();
		local_irq_enable();
		begin_tenure();
	}
	report_failed_gate();
	up(&queue);
	unlock_shadows();
}

static void page_in_for_kernel(struct work_struct *work)
{
	struct gate *gate = xchg(&wanted_by_kernel, NULL);

	if (gate && page_in(gate, false) != -EINTR) {
		end_page_in();
		return;
	}
	lock_shadows();
	evict_for(NULL);
	report_failed_gate();
	unlock_shadows();
}

static DECLARE_WORK(paging_work, page_in_for_kernel);

static void start_work(struct irq_work *work)
{
	queue_work(system_unbound_wq, &paging_work);
}

static DEFINE_IRQ_WORK(paging_irq_work, start_work);

/*
 * This may be called from any context. With NULL, it only takes back the pages that a failure has
 * left behind.
 */
void page_in_later(struct gate *gate)
{
	if (gate)
		WRITE_ONCE(wanted_by_kernel, gate);
	irq_work_queue(&paging_irq_work);
}

/* Call this once the kernel has no far mapping, so that it can queue nothing more. */
void empty_queue(void)
{
	irq_work_sync(&paging_irq_work);
	cancel_work_sync(&paging_work);
	wanted_by_kernel = NULL;
	down(&queue);
	for (int i = 0; i < ARRAY_SIZE(tenures); i++)
		end_tenure(&tenures[i]);
	up(&queue);
}
