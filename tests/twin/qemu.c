// SPDX-License-Identifier: GPL-2.0
/* Config space as QEMU has it, which the rest of the guest no longer sees. */
#include "twin.h"

struct pci_ops *qemu_ops;
/* The real accessors want only its number and domain. */
static struct pci_bus any_bus;

void qemu_attach(struct pci_bus *root)
{
	qemu_ops = root->ops;
	any_bus.sysdata = root->sysdata;
}

u32 qemu_read(u8 bus, unsigned int devfn, int at, int size)
{
	u32 value = ~0;

	any_bus.number = bus;
	qemu_ops->read(&any_bus, devfn, at, size, &value);
	return value;
}

void qemu_write(u8 bus, unsigned int devfn, int at, int size, u32 value)
{
	any_bus.number = bus;
	qemu_ops->write(&any_bus, devfn, at, size, value);
}

/* Puts an ivshmem function's memory at an address, or with 0 nowhere. */
void qemu_place(u8 bus, unsigned int devfn, u64 address)
{
	qemu_write(bus, devfn, PCI_COMMAND, 2, 0);
	if (!address)
		return;
	qemu_write(bus, devfn, PCI_BASE_ADDRESS_2, 4, lower_32_bits(address));
	qemu_write(bus, devfn, PCI_BASE_ADDRESS_3, 4, upper_32_bits(address));
	qemu_write(bus, devfn, PCI_COMMAND, 2, PCI_COMMAND_MEMORY);
}
