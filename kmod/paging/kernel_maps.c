// SPDX-License-Identifier: GPL-2.0
/*
 * The kernel's mappings of far addresses. Each is an ioremap() of the slot whose pages are not
 * present.
 */
#include "internal.h"

#include <linux/rbtree_latch.h>
#include <linux/slab.h>

struct kernel_map {
	struct latch_tree_node node;
	struct rcu_head rcu;
	unsigned long start, size;
	struct gate *gate;
};

/* This changes under the gates' lock. A page fault reads it with no lock. */
static struct latch_tree_root maps;
/* This includes the mappings that are being made. It is negative while none may be made. */
static atomic_t map_count = ATOMIC_INIT(-1);

static struct kernel_map *map_of(struct latch_tree_node *node)
{
	return container_of(node, struct kernel_map, node);
}

static bool is_before(struct latch_tree_node *a, struct latch_tree_node *b)
{
	return map_of(a)->start < map_of(b)->start;
}

static int compare(void *key, struct latch_tree_node *node)
{
	unsigned long address = (unsigned long)key;

	if (address < map_of(node)->start)
		return -1;
	return address - map_of(node)->start >= map_of(node)->size;
}

static const struct latch_tree_ops by_address = { .less = is_before, .comp = compare };

static struct kernel_map *find_map(unsigned long address)
{
	struct latch_tree_node *node = latch_tree_find((void *)address, &maps, &by_address);

	return node ? map_of(node) : NULL;
}

/* Returns NULL unless the whole range is in one far mapping. */
struct gate *gate_of_kernel_range(unsigned long address, unsigned long size)
{
	struct kernel_map *map;
	struct gate *gate = NULL;

	rcu_read_lock();
	map = find_map(address);
	if (map && size <= map->start + map->size - address)
		gate = map->gate;
	rcu_read_unlock();
	return gate;
}

/*
 * Toggling PGE drops every translation, of every PCID. The kernel's own call for that is not for
 * modules.
 */
static void flush_everything(void *unused)
{
	unsigned long cr4;

	asm volatile("mov %%cr4, %0" : "=r"(cr4));
	asm volatile("mov %0, %%cr4; mov %1, %%cr4" : : "r"(cr4 ^ X86_CR4_PGE), "r"(cr4) : "memory");
}

static void hide_new_map(struct kernel_map *map, unsigned long cache)
{
	unsigned int level;

	for (unsigned long at = map->start; at < map->start + map->size; at += page_level_size(level)) {
		unsigned long *leaf = (unsigned long *)lookup_address(at, &level);

		/*
		 * Linux reads GLOBAL without PRESENT as PROT_NONE, so iounmap() takes the leaf as
		 * it is.
		 */
		WRITE_ONCE(*leaf, (*leaf & ~(_PAGE_PRESENT | CACHE_BITS)) | _PAGE_GLOBAL | cache);
	}
	/* A CPU may have loaded a translation by speculation while the pages were present. */
	on_each_cpu(flush_everything, NULL, true);
}

static void __iomem *make_map(u64 far, unsigned long size, unsigned long cache)
{
	struct bar *bar = bar_at(far, size);
	struct kernel_map *map = bar ? kmalloc(sizeof(*map), GFP_KERNEL) : NULL;
	void __iomem *address = NULL;
	unsigned long flags;

	/*
	 * PAT knows one type for a slot, so it is always told the same, and one die's refuses no
	 * other's.
	 */
	if (map)
		address = ioremap(far - bar->given.far + bar->given.real, size);
	if (!address) {
		kfree(map);
		return NULL;
	}
	map->start = (unsigned long)address & PAGE_MASK;
	map->size = PAGE_ALIGN(offset_in_page(far) + size);
	map->gate = bar->gate;
	hide_new_map(map, cache);

	local_irq_save(flags);
	lock_gates();
	latch_tree_insert(&map->node, &maps, &by_address);
	unlock_gates();
	local_irq_restore(flags);
	return address;
}

void __iomem *map_far(u64 far, unsigned long size, unsigned long cache)
{
	void __iomem *address;

	if (!atomic_inc_unless_negative(&map_count))
		return NULL;
	address = make_map(far, size, cache);
	if (!address)
		atomic_dec(&map_count);
	return address;
}

void unmap_far(volatile void __iomem *address)
{
	struct kernel_map *map;
	unsigned long flags;

	local_irq_save(flags);
	lock_gates();
	map = find_map((unsigned long)address);
	if (map) {
		latch_tree_erase(&map->node, &maps, &by_address);
		forget_kernel_pages(map->start, map->size);
	}
	unlock_gates();
	local_irq_restore(flags);

	iounmap(address);
	if (map) {
		kfree_rcu(map, rcu);
		atomic_dec(&map_count);
	}
}

int forbid_kernel_maps(void)
{
	return atomic_cmpxchg(&map_count, 0, -1) > 0 ? -EBUSY : 0;
}

void allow_kernel_maps(void)
{
	atomic_cmpxchg(&map_count, -1, 0);
}
