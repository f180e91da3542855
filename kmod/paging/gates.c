// SPDX-License-Identifier: GPL-2.0
/* Opening and closing gates. A gate opens only once each of its rivals has read back as closed. */
#include "internal.h"

#define ADDRESS_PORT	0xcf8
#define DATA_PORT	0xcfc

/*
 * This is a bare spinlock, because a borrow takes it in a page fault and drops it in the debug trap
 * that follows.
 */
static arch_spinlock_t lock = __ARCH_SPIN_LOCK_UNLOCKED;

/* The last gate that did not read back, until that has been logged. */
static struct gate *failed;

void lock_gates(void)
{
	arch_spin_lock(&lock);
}

void unlock_gates(void)
{
	arch_spin_unlock(&lock);
}

/*
 * A CPU that is held may own the kernel's lock on config space, and be between the two ports. So
 * during a hold the ports are used with no lock, and the first is put back. That needs no ECAM.
 */
static u32 select_register(struct pci_dev *dev, int offset)
{
	u32 interrupted = inl(ADDRESS_PORT);

	outl(BIT(31) | pci_dev_id(dev) << 8 | offset, ADDRESS_PORT);
	return interrupted;
}

static u32 read_config(struct pci_dev *dev, int offset)
{
	u32 interrupted, value = U32_MAX;

	if (!are_others_held()) {
		plain_config->read(dev->bus, dev->devfn, offset, 4, &value);
		return value;
	}
	interrupted = select_register(dev, offset);
	value = inl(DATA_PORT);
	outl(interrupted, ADDRESS_PORT);
	return value;
}

static void write_config(struct pci_dev *dev, int offset, u32 value)
{
	u32 interrupted;

	if (!are_others_held()) {
		plain_config->write(dev->bus, dev->devfn, offset, 4, value);
		return;
	}
	interrupted = select_register(dev, offset);
	outl(value, DATA_PORT);
	outl(interrupted, ADDRESS_PORT);
}

static bool set_gate(struct gate *gate, enum gate_state state)
{
	u32 value = state == GATE_OPEN ? gate->given.open : gate->given.closed;

	if (gate->state == state)
		return true;
	/*
	 * A write to memory is posted. The answer to a read cannot come until those before it are
	 * through.
	 */
	if (state == GATE_CLOSED) {
		mb();
		read_config(gate->below, PCI_VENDOR_ID);
	}
	write_config(gate->dev, PCI_PREF_LIMIT_UPPER32, value);
	if (read_config(gate->dev, PCI_PREF_LIMIT_UPPER32) == value) {
		WRITE_ONCE(gate->state, state);
		return true;
	}
	WRITE_ONCE(gate->state, GATE_UNKNOWN);
	WRITE_ONCE(failed, gate);
	counters.failures++;
	return false;
}

/* Without the lock, the answer is only a hint. */
bool is_routed(const struct gate *gate)
{
	for (; gate; gate = gate->above)
		if (READ_ONCE(gate->state) != GATE_OPEN)
			return false;
	return true;
}

/* No CPU may be able to reach what this parks. Each call tries a gate that has failed again. */
bool route(struct gate *gate)
{
	struct gate *other;

	if (gate->above && !route(gate->above))
		return false;
	if (gate->state == GATE_OPEN)
		return true;
	for_each_gate(other)
		if (are_rivals(gate, other) && !set_gate(other, GATE_CLOSED))
			return false;
	return set_gate(gate, GATE_OPEN);
}

static bool close_any_above(struct gate *gate)
{
	for (; gate; gate = gate->above)
		if (gate->given.closed != gate->given.open && set_gate(gate, GATE_CLOSED))
			return true;
	return false;
}

/*
 * Ends a borrow, during which user mappings of the parked dies have kept their pages. Returns
 * whether there were any. If there were none, the borrower stays routed.
 */
bool route_users_again(struct gate *borrower)
{
	bool has_any = false, has_failed = false;
	struct gate *gate;

	for_each_gate(gate) {
		if (gate->users && gate->state != GATE_OPEN) {
			has_any = true;
			has_failed |= !route(gate);
		}
	}
	if (!has_failed)
		return has_any;
	/*
	 * Their pages cannot be taken back from here. Until they are, they must at least reach no
	 * die.
	 */
	for_each_gate(gate)
		if (gate->users && gate->above && gate->state != GATE_OPEN && !close_any_above(gate->above))
			panic("barswap_paging: no bridge above %s will close", pci_name(gate->dev));
	if (!close_any_above(borrower))
		panic("barswap_paging: no bridge above %s will close", pci_name(borrower->below));
	page_in_later(NULL);
	return true;
}

void count_users(struct gate *gate, int change)
{
	for (; gate; gate = gate->above)
		gate->users += change;
}

/* The other CPUs must be held. No two bridges have the same bus behind them. */
int check_ports(void)
{
	struct gate *gate;

	for_each_gate(gate)
		if ((u8)(read_config(gate->dev, PCI_PRIMARY_BUS) >> 8) != gate->dev->subordinate->number)
			return -EIO;
	return 0;
}

void report_failed_gate(void)
{
	struct gate *gate = xchg(&failed, NULL);

	if (gate)
		pr_err_ratelimited("bridge %s does not keep what is written to its window, so the dies that need it cannot be reached\n",
				   pci_name(gate->dev));
}
