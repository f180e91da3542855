// SPDX-License-Identifier: GPL-2.0
/*
 * Keeping everyone else from changing a gate.
 *
 * Waking, error recovery and a rescan all write a bridge's window from what the kernel once saw or
 * believes. Each config write to these buses passes through here, and such a one gets today's value.
 */
#include "internal.h"

struct pci_ops *plain_config;
static struct pci_ops pinning_config;

/* Finds a gate by its address, because a rescan makes a new pci_dev for the same bridge. */
static struct gate *gate_at(struct pci_bus *bus, unsigned int devfn)
{
	struct gate *gate;

	for_each_gate(gate)
		if (gate->given.bus == bus->number && gate->given.devfn == devfn)
			return gate;
	return NULL;
}

static void mend(struct pci_bus *bus, unsigned int devfn, int offset, u32 bits, u32 value)
{
	u32 found = ~value;

	plain_config->read(bus, devfn, offset, 4, &found);
	if ((found & bits) != value)
		plain_config->write(bus, devfn, offset, 4, value);
}

/* The base is written first, since a reset leaves it at address 0. */
static void mend_window(struct pci_bus *bus, struct gate *gate)
{
	const struct barswap_paged_bridge *given = &gate->given;

	mend(bus, given->devfn, PCI_PREF_BASE_UPPER32, U32_MAX, given->base_upper);
	mend(bus, given->devfn, PCI_PREF_MEMORY_BASE, WINDOW_ADDRESS_BITS, given->low);
	mend(bus, given->devfn, PCI_PREF_LIMIT_UPPER32, U32_MAX,
	     gate->state == GATE_OPEN ? given->open : given->closed);
}

static int write_pinned(struct pci_bus *bus, unsigned int devfn, int offset, int size, u32 value)
{
	bool is_window = offset >= PCI_PREF_MEMORY_BASE && offset < PCI_PREF_LIMIT_UPPER32 + 4;
	bool may_begin_to_decode = offset == PCI_COMMAND && (value & PCI_COMMAND_MEMORY);
	struct gate *gate = NULL;
	unsigned long flags;

	if (is_window || may_begin_to_decode) {
		local_irq_save(flags);
		lock_gates();
		gate = gate_at(bus, devfn);
		if (gate)
			mend_window(bus, gate);
		unlock_gates();
		local_irq_restore(flags);
	}
	if (gate && is_window)
		return PCIBIOS_SUCCESSFUL;
	return plain_config->write(bus, devfn, offset, size, value);
}

/*
 * A new bus inherits the operations of its parent, and one that is removed may outlive the module.
 */
static void unpin_bus(struct pci_bus *bus)
{
	if (bus->ops == &pinning_config)
		pci_bus_set_ops(bus, plain_config);
}

static void unpin_tree(struct pci_bus *bus)
{
	struct pci_bus *child;

	unpin_bus(bus);
	list_for_each_entry(child, &bus->children, node)
		unpin_tree(child);
}

/* Pinning and unpinning need the kernel's lock against rescans. */
int pin_windows(void)
{
	struct gate *gate;

	plain_config = gates[0].dev->bus->ops;
	for_each_gate(gate) {
		if (gate->dev->bus->ops != plain_config || plain_config->remove_bus) {
			pci_err(gate->dev, "barswap_paging: its bus has config accessors of its own\n");
			return -EOPNOTSUPP;
		}
	}
	pinning_config = *plain_config;
	pinning_config.write = write_pinned;
	pinning_config.remove_bus = unpin_bus;
	for_each_gate(gate)
		pci_bus_set_ops(gate->dev->bus, &pinning_config);
	return 0;
}

void unpin_windows(void)
{
	struct pci_bus *root = NULL;

	while ((root = pci_find_next_bus(root)))
		unpin_tree(root);
}
