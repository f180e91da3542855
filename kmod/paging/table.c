// SPDX-License-Identifier: GPL-2.0
/* The table that barswapd gives. It is static, so a pointer into it is valid even after a stop. */
#include "internal.h"

#include <linux/pm_runtime.h>
#include <linux/uaccess.h>

struct gate gates[BARSWAP_MAX_BRIDGES];
struct bar bars[BARSWAP_MAX_BARS];
int gate_count, bar_count;
struct barswap_paging_counters counters;

/*
 * This resource keeps the kernel from placing anything among the far addresses, and lets drivers
 * claim them.
 */
static struct resource far_space = { .name = "barswap far", .flags = IORESOURCE_MEM };

bool are_rivals(const struct gate *a, const struct gate *b)
{
	return a->above == b->above && a != b && a->first <= b->last && b->first <= a->last;
}

/*
 * Returns whether what is behind one gate must be parked while what is behind the other is routed.
 */
bool exclude_each_other(const struct gate *a, const struct gate *b)
{
	for (; a; a = a->above)
		for (const struct gate *other = b; other; other = other->above)
			if (are_rivals(a, other))
				return true;
	return false;
}

static u64 cpu_limit(void)
{
	return BIT_ULL(boot_cpu_data.x86_phys_bits);
}

bool is_far(u64 address)
{
	return READ_ONCE(bar_count) && address >= cpu_limit() && address <= far_space.end;
}

bool is_in_a_slot(u64 address, u64 size)
{
	struct bar *bar;

	for_each_bar(bar)
		if (address < bar->given.real + bar->given.size && bar->given.real < address + size)
			return true;
	return false;
}

struct bar *bar_at(u64 far, u64 size)
{
	struct bar *bar;

	for_each_bar(bar) {
		u64 offset = far - bar->given.far;

		if (offset < bar->given.size && size <= bar->given.size - offset)
			return bar;
	}
	return NULL;
}

static struct gate *gate_of(struct pci_dev *dev)
{
	struct gate *gate;

	for_each_gate(gate)
		if (gate->dev == dev)
			return gate;
	return NULL;
}

/* A function that sleeps may come back with the registers that it had long ago. */
static struct pci_dev *get_awake(u8 bus, u8 devfn)
{
	struct pci_dev *dev = pci_get_domain_bus_and_slot(0, bus, devfn);

	if (dev)
		pm_runtime_get_sync(&dev->dev);
	return dev;
}

static void put_awake(struct pci_dev *dev)
{
	pm_runtime_put(&dev->dev);
	pci_dev_put(dev);
}

static int refuse(struct pci_dev *dev, const char *reason)
{
	pci_err(dev, "barswap_paging: %s\n", reason);
	return -EINVAL;
}

static int check_window(struct gate *gate)
{
	const struct barswap_paged_bridge *given = &gate->given;
	u32 low, base_upper, limit_upper;

	if (!pci_is_bridge(gate->dev) || (!gate->above && !pci_is_root_bus(gate->dev->bus)))
		return refuse(gate->dev, "it is no bridge, or the one above it is not in the table");
	if (given->closed != given->open && given->closed >= given->base_upper)
		return refuse(gate->dev, "its closed value would leave the window open");
	pci_read_config_dword(gate->dev, PCI_PREF_MEMORY_BASE, &low);
	pci_read_config_dword(gate->dev, PCI_PREF_BASE_UPPER32, &base_upper);
	pci_read_config_dword(gate->dev, PCI_PREF_LIMIT_UPPER32, &limit_upper);
	if ((low & WINDOW_ADDRESS_BITS) != given->low || base_upper != given->base_upper ||
	    (limit_upper != given->open && limit_upper != given->closed))
		return refuse(gate->dev, "its window is not as the table has it");
	gate->state = limit_upper == given->open ? GATE_OPEN : GATE_CLOSED;
	return 0;
}

static int add_gate(const struct barswap_paged_bridge *given)
{
	struct pci_dev *dev = get_awake(given->bus, given->devfn);
	struct gate *gate = &gates[gate_count], *other;
	int error;

	if (!dev)
		return -ENODEV;
	*gate = (struct gate){
		.given = *given,
		.dev = dev,
		.above = gate_of(pci_upstream_bridge(dev)),
		.first = (u64)given->base_upper << 32 | (given->low & 0xfff0) << 16,
		.last = (u64)given->open << 32 | given->low | (SZ_1M - 1),
	};
	gate_count++;
	error = check_window(gate);
	if (error)
		return error;
	for_each_gate(other)
		if (are_rivals(gate, other) && (gate->state == GATE_OPEN || other->state == GATE_OPEN))
			return refuse(dev, "it has a rival, and the two do not both begin closed");
	return 0;
}

static bool has_bar_at(struct pci_dev *dev, u64 address)
{
	for (int index = 0; index + 1 < PCI_STD_NUM_BARS; index++) {
		u32 low, high;

		pci_read_config_dword(dev, PCI_BASE_ADDRESS_0 + 4 * index, &low);
		if ((low & PCI_BASE_ADDRESS_SPACE_IO) || !(low & PCI_BASE_ADDRESS_MEM_TYPE_64))
			continue;
		pci_read_config_dword(dev, PCI_BASE_ADDRESS_0 + 4 * ++index, &high);
		if (((u64)high << 32 | (low & ~0xfU)) == address)
			return true;
	}
	return false;
}

static int check_bar(struct bar *bar, u64 least_far)
{
	const struct barswap_paged_bar *given = &bar->given;

	if (given->size < PAGE_SIZE || !is_power_of_2(given->size) ||
	    !IS_ALIGNED(given->real | given->far, given->size) || given->real >= cpu_limit() ||
	    given->far < least_far || given->far >= BIT_ULL(__PHYSICAL_MASK_SHIFT))
		return refuse(bar->dev, "a BAR's size or addresses make no sense");
	if (bar->dev->dev.driver)
		return refuse(bar->dev, "it has a driver, which knows its real addresses");
	if (!bar->gate || !has_bar_at(bar->dev, given->real))
		return refuse(bar->dev, "it has no gate, or no BAR at the table's address");
	for (struct gate *gate = bar->gate; gate; gate = gate->above) {
		if (given->real < gate->first || given->real + given->size - 1 > gate->last)
			return refuse(gate->dev, "its window misses a BAR behind it");
		gate->below = bar->dev;
	}
	return 0;
}

static int add_bar(const struct barswap_paged_bar *given)
{
	struct pci_dev *dev = get_awake(given->bus, given->devfn);
	struct bar *bar = &bars[bar_count];
	u64 least_far = bar_count ? bar[-1].given.far + bar[-1].given.size : cpu_limit();

	if (!dev)
		return -ENODEV;
	*bar = (struct bar){ .given = *given, .dev = dev, .gate = gate_of(pci_upstream_bridge(dev)) };
	smp_store_release(&bar_count, bar_count + 1);
	return check_bar(bar, least_far);
}

static int claim_far_space(void)
{
	const struct barswap_paged_bar *last = &bars[bar_count - 1].given;
	int error;

	if (iomem_resource.end != cpu_limit() - 1)
		return -EADDRINUSE;
	far_space.start = cpu_limit();
	far_space.end = last->far + last->size - 1;
	iomem_resource.end = far_space.end;
	error = request_resource(&iomem_resource, &far_space);
	if (error)
		iomem_resource.end = cpu_limit() - 1;
	return error;
}

static int get_bridge(const struct barswap_page_table *table, int index, struct barswap_paged_bridge *to)
{
	const struct barswap_paged_bridge __user *all = u64_to_user_ptr(table->bridges);

	return copy_from_user(to, all + index, sizeof(*to)) ? -EFAULT : 0;
}

static int get_bar(const struct barswap_page_table *table, int index, struct barswap_paged_bar *to)
{
	const struct barswap_paged_bar __user *all = u64_to_user_ptr(table->bars);

	return copy_from_user(to, all + index, sizeof(*to)) ? -EFAULT : 0;
}

/* drop_table() must follow, even if this fails. */
int take_table(const struct barswap_page_table *table)
{
	struct barswap_paged_bridge bridge;
	struct barswap_paged_bar bar;
	struct gate *gate;
	int error = 0;

	if (table->bridge_count > BARSWAP_MAX_BRIDGES || table->bar_count > BARSWAP_MAX_BARS)
		return -E2BIG;
	if (!table->bar_count)
		return -EINVAL;
	for (int index = 0; !error && index < table->bridge_count; index++)
		error = get_bridge(table, index, &bridge) ?: add_gate(&bridge);
	for (int index = 0; !error && index < table->bar_count; index++)
		error = get_bar(table, index, &bar) ?: add_bar(&bar);
	for_each_gate(gate)
		if (!error && !gate->below)
			error = refuse(gate->dev, "no paged BAR is behind it");
	return error ?: claim_far_space();
}

/* Returns 0 if this is the table in use. */
int compare_table(const struct barswap_page_table *table)
{
	struct barswap_paged_bridge bridge;
	struct barswap_paged_bar bar;

	if (table->bridge_count != gate_count || table->bar_count != bar_count)
		return -EBUSY;
	for (int index = 0; index < gate_count; index++)
		if (get_bridge(table, index, &bridge) || memcmp(&bridge, &gates[index].given, sizeof(bridge)))
			return -EBUSY;
	for (int index = 0; index < bar_count; index++)
		if (get_bar(table, index, &bar) || memcmp(&bar, &bars[index].given, sizeof(bar)))
			return -EBUSY;
	return 0;
}

void drop_table(void)
{
	int had_gates = gate_count, had_bars = bar_count;

	/*
	 * This is done under the lock, so that no mapping of a far address is made after the last
	 * is revoked.
	 */
	lock_shadows();
	revoke_every_shadow();
	WRITE_ONCE(bar_count, 0);
	WRITE_ONCE(gate_count, 0);
	unlock_shadows();
	synchronize_rcu();

	if (far_space.parent) {
		remove_resource(&far_space);
		iomem_resource.end = cpu_limit() - 1;
	}
	far_space.end = 0;
	while (had_bars)
		put_awake(bars[--had_bars].dev);
	while (had_gates)
		put_awake(gates[--had_gates].dev);
}
