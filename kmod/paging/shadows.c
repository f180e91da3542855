// SPDX-License-Identifier: GPL-2.0
/*
 * User mappings of far addresses.
 *
 * What a driver maps or revokes only changes the VMA's shadow. Pages are made present from the shadow
 * while the die is routed, and taken back before it is parked. So the driver never sees a swap, and
 * no swap happens under one of its locks.
 */
#include "internal.h"

#include <linux/file.h>
#include <linux/hashtable.h>
#include <linux/pagemap.h>
#include <linux/slab.h>

/* Nothing else sets both hints. Unlike vm_ops, they stay with a VMA whatever its driver does. */
#define PAGED_VMA	(VM_SEQ_READ | VM_RAND_READ)
#define DEVICE_VMA	(VM_IO | VM_PFNMAP | VM_DONTEXPAND | VM_DONTDUMP)

struct shadow {
	/* The VMA points here, in place of the driver's. */
	struct vm_operations_struct operations;
	const struct vm_operations_struct *driver;
	struct hlist_node by_mapping;
	struct address_space *mapping;
	struct rcu_head rcu;

	struct gate *gate;
	struct rb_root_cached extents;

	/*
	 * While the driver's mmap is running, these are its VMA and the offset that the extents go
	 * by.
	 */
	struct vm_area_struct *unadopted;
	pgoff_t unadopted_offset;

	/* While pages may be present, it is in a list and holds its file. */
	struct list_head link;
	struct file *file;
	pgoff_t first_present, last_present;
	bool is_leaving;
};

static DEFINE_MUTEX(lock);
static struct task_struct *lock_holder;
static atomic_t lock_users;

/* A hook reads it with no lock. Those that are not yet adopted are under NULL. */
static DEFINE_HASHTABLE(shadows, 8);
static LIST_HEAD(with_pages);

#define for_each_shadow_of(shadow, next, key) \
	hash_for_each_possible_safe(shadows, shadow, next, by_mapping, (unsigned long)(key)) \
		if (shadow->mapping == (key))

void lock_shadows(void)
{
	atomic_inc(&lock_users);
	mutex_lock(&lock);
	WRITE_ONCE(lock_holder, current);
}

void unlock_shadows(void)
{
	WRITE_ONCE(lock_holder, NULL);
	mutex_unlock(&lock);
	atomic_dec(&lock_users);
}

bool holds_shadows_lock(void)
{
	return READ_ONCE(lock_holder) == current;
}

bool is_shadows_lock_wanted(void)
{
	return atomic_read(&lock_users);
}

bool is_shadowed(struct vm_area_struct *vma)
{
	const struct vm_operations_struct *operations = vma ? READ_ONCE(vma->vm_ops) : NULL;

	return operations && operations->fault == shadow_fault;
}

static struct shadow *shadow_of(struct vm_area_struct *vma)
{
	return container_of(vma->vm_ops, struct shadow, operations);
}

bool has_shadows(struct address_space *mapping)
{
	struct shadow *shadow;

	hash_for_each_possible_rcu(shadows, shadow, by_mapping, (unsigned long)mapping)
		if (shadow->mapping == mapping)
			return true;
	return false;
}

static unsigned long address_of(struct vm_area_struct *vma, pgoff_t page)
{
	page = clamp(page, vma->vm_pgoff, vma->vm_pgoff + vma_pages(vma));
	return vma->vm_start + PFN_PHYS(page - vma->vm_pgoff);
}

static void change_users(struct shadow *shadow, int change)
{
	local_irq_disable();
	lock_gates();
	count_users(shadow->gate, change);
	unlock_gates();
	local_irq_enable();
}

static void begin_presence(struct shadow *shadow, struct file *file)
{
	shadow->file = get_file(file);
	list_add(&shadow->link, &with_pages);
	change_users(shadow, 1);
}

static void end_presence(struct shadow *shadow)
{
	if (!shadow->file)
		return;
	change_users(shadow, -1);
	list_del(&shadow->link);
	fput(shadow->file);
	shadow->file = NULL;
	shadow->is_leaving = false;
}

/*
 * This goes in the order of the file's tree, as truncation does. That makes it safe against fork
 * and mremap, which copy and move present pages. Each call ends with a TLB shootdown.
 */
static void take_pages_back(struct address_space *mapping)
{
	struct hlist_node *next;
	struct shadow *shadow;

	i_mmap_lock_read(mapping);
	for (struct rb_node *at = rb_first_cached(&mapping->i_mmap); at; at = rb_next(at)) {
		struct vm_area_struct *vma = rb_entry(at, struct vm_area_struct, shared.rb);
		unsigned long start = vma->vm_start, end = vma->vm_end;

		if (is_shadowed(vma)) {
			if (!shadow_of(vma)->is_leaving)
				continue;
			start = address_of(vma, shadow_of(vma)->first_present);
			end = address_of(vma, shadow_of(vma)->last_present + 1);
		} else if (!awaits_adoption(vma)) {
			continue;
		}
		/*
		 * That leaves one whose driver has replaced vm_ops since. It loses all its pages.
		 */
		if (start < end)
			zap_vma_ptes(vma, start, end - start);
	}
	i_mmap_unlock_read(mapping);
	for_each_shadow_of(shadow, next, mapping)
		if (shadow->is_leaving)
			end_presence(shadow);
}

static void evict_leaving(struct list_head *leaving)
{
	while (!list_empty(leaving))
		take_pages_back(list_first_entry(leaving, struct shadow, link)->mapping);
}

/*
 * Takes back the pages of all that routing `gate` would park, and of all that a failure has parked.
 */
void evict_for(struct gate *gate)
{
	struct shadow *shadow, *next;
	LIST_HEAD(leaving);

	/* This CPU is held during a borrow, so it never sees the gates of one. */
	list_for_each_entry_safe(shadow, next, &with_pages, link) {
		shadow->is_leaving = exclude_each_other(gate, shadow->gate) || !is_routed(shadow->gate);
		if (shadow->is_leaving)
			list_move(&shadow->link, &leaving);
	}
	evict_leaving(&leaving);
}

struct gate *gate_of_page(struct vm_area_struct *vma, pgoff_t page)
{
	if (!is_shadowed(vma) || !extent_at(&shadow_of(vma)->extents, page))
		return NULL;
	return shadow_of(vma)->gate;
}

struct filling {
	struct vm_area_struct *vma;
	struct extent *extent;
};

/*
 * The entry is made by hand, because vmf_insert_pfn() would impose the one type that PAT knows for
 * the slot.
 */
static int fill_entry(pte_t *entry, unsigned long address, void *data)
{
	struct filling *filling = data;
	struct vm_area_struct *vma = filling->vma;
	struct extent *extent = filling->extent;
	unsigned long pfn = extent->first_pfn + (linear_page_index(vma, address) - extent->first);
	unsigned long protection = (pgprot_val(vma->vm_page_prot) & ~_PAGE_CACHE_MASK) | extent->cache;

	if (pte_none(*entry))
		set_pte(entry, pte_mkspecial(pfn_pte(pfn, __pgprot(protection))));
	return 0;
}

/*
 * Makes a page of an extent present, with all others of its page table. Fails with EAGAIN if its
 * die is parked.
 */
int make_present(struct vm_area_struct *vma, pgoff_t page)
{
	struct shadow *shadow = shadow_of(vma);
	unsigned long table = ALIGN_DOWN(address_of(vma, page), PMD_SIZE);
	pgoff_t first = linear_page_index(vma, max(table, vma->vm_start));
	pgoff_t last = linear_page_index(vma, min(table + PMD_SIZE, vma->vm_end) - 1);
	struct filling filling = { vma };
	int error = 0;

	if (!is_routed(shadow->gate))
		return -EAGAIN;
	if (!shadow->file) {
		begin_presence(shadow, vma->vm_file);
		shadow->first_present = shadow->last_present = page;
		/* Until it had a user, the kernel could park the die and leave it so. */
		if (!is_routed(shadow->gate)) {
			end_presence(shadow);
			return -EAGAIN;
		}
	}
	while (!error && (filling.extent = next_extent(&shadow->extents, filling.extent, first, last))) {
		pgoff_t from = max(first, filling.extent->first), to = min(last, filling.extent->last);

		shadow->first_present = min(shadow->first_present, from);
		shadow->last_present = max(shadow->last_present, to);
		error = apply_to_page_range(vma->vm_mm, address_of(vma, from), PFN_PHYS(to - from + 1),
					    fill_entry, &filling);
	}
	return error;
}

vm_fault_t ask_driver(struct vm_fault *fault)
{
	const struct vm_operations_struct *driver = shadow_of(fault->vma)->driver;

	return driver && driver->fault ? driver->fault(fault) : VM_FAULT_SIGBUS;
}

static struct shadow *new_shadow(struct address_space *mapping)
{
	struct shadow *shadow = kzalloc(sizeof(*shadow), GFP_KERNEL | __GFP_NOFAIL);

	shadow->extents = RB_ROOT_CACHED;
	shadow->mapping = mapping;
	hash_add_rcu(shadows, &shadow->by_mapping, (unsigned long)mapping);
	/* A VMA is about to point into this module. */
	if (mapping)
		__module_get(THIS_MODULE);
	return shadow;
}

static void free_shadow(struct shadow *shadow)
{
	end_presence(shadow);
	remove_extents(&shadow->extents, 0, ULONG_MAX);
	hash_del_rcu(&shadow->by_mapping);
	if (shadow->mapping)
		module_put(THIS_MODULE);
	kfree_rcu(shadow, rcu);
}

/*
 * This runs at a fork, a split or an mremap. The new VMA gets a copy of the shadow, because a
 * driver may revoke one VMA alone.
 */
static void shadow_open(struct vm_area_struct *vma)
{
	struct shadow *old = shadow_of(vma), *shadow;

	lock_shadows();
	shadow = new_shadow(old->mapping);
	shadow->operations = old->operations;
	shadow->driver = old->driver;
	shadow->gate = old->gate;
	copy_extents(&shadow->extents, &old->extents, 0);
	shadow->first_present = old->first_present;
	shadow->last_present = old->last_present;
	if (old->file)
		begin_presence(shadow, old->file);
	smp_store_release(&vma->vm_ops, &shadow->operations);
	unlock_shadows();
	if (shadow->driver && shadow->driver->open)
		shadow->driver->open(vma);
}

static void shadow_close(struct vm_area_struct *vma)
{
	struct shadow *shadow = shadow_of(vma);

	if (shadow->driver && shadow->driver->close)
		shadow->driver->close(vma);
	lock_shadows();
	vma->vm_ops = shadow->driver;
	free_shadow(shadow);
	unlock_shadows();
}

static struct shadow *adopt(struct vm_area_struct *vma)
{
	struct shadow *shadow = new_shadow(vma->vm_file->f_mapping);

	shadow->driver = vma->vm_ops;
	if (shadow->driver)
		shadow->operations = *shadow->driver;
	shadow->operations.open = shadow_open;
	shadow->operations.close = shadow_close;
	shadow->operations.fault = shadow_fault;
	shadow->operations.huge_fault = NULL;
	/*
	 * Without map_pages every fault takes the mmap lock, so none runs while the VMA is being
	 * copied.
	 */
	shadow->operations.map_pages = NULL;
	smp_store_release(&vma->vm_ops, &shadow->operations);
	return shadow;
}

static struct shadow *find_unadopted(struct vm_area_struct *vma)
{
	struct hlist_node *next;
	struct shadow *shadow;

	for_each_shadow_of(shadow, next, NULL)
		if (shadow->unadopted == vma)
			return shadow;
	return NULL;
}

bool awaits_adoption(struct vm_area_struct *vma)
{
	return (vma->vm_flags & (PAGED_VMA | VM_PFNMAP)) == (PAGED_VMA | VM_PFNMAP) && !is_shadowed(vma);
}

/*
 * This runs at the very end of mmap, because a driver may set vm_ops, vm_file and vm_pgoff after it
 * has mapped.
 */
int adopt_after_mmap(struct vm_area_struct *vma)
{
	struct shadow *draft, *shadow;

	lock_shadows();
	draft = find_unadopted(vma);
	if (draft) {
		shadow = adopt(vma);
		shadow->gate = draft->gate;
		copy_extents(&shadow->extents, &draft->extents, vma->vm_pgoff - draft->unadopted_offset);
		free_shadow(draft);
	}
	unlock_shadows();
	return 0;
}

static void set_flags(struct vm_area_struct *vma, vm_flags_t flags)
{
#ifdef BARSWAP_HAS_VM_FLAGS_MOD
	__vm_flags_mod(vma, flags, 0);
#else
	vma->vm_flags |= flags;
#endif
}

static struct shadow *shadow_for(struct vm_area_struct *vma)
{
	struct shadow *draft;

	if (is_shadowed(vma))
		return shadow_of(vma);
	draft = find_unadopted(vma);
	if (draft && awaits_adoption(vma))
		return draft;
	/* An mmap that failed has left it, and its VMA's memory has been used again. */
	if (draft)
		free_shadow(draft);
	set_flags(vma, PAGED_VMA | DEVICE_VMA);
	if (vma_lookup(vma->vm_mm, vma->vm_start) == vma)
		return adopt(vma);
	draft = new_shadow(NULL);
	draft->unadopted = vma;
	draft->unadopted_offset = vma->vm_pgoff;
	return draft;
}

static pgoff_t page_of(struct shadow *shadow, struct vm_area_struct *vma, unsigned long address)
{
	pgoff_t offset = shadow->unadopted ? shadow->unadopted_offset : vma->vm_pgoff;

	return offset + PHYS_PFN(address - vma->vm_start);
}

static int add_far_extent(struct vm_area_struct *vma, unsigned long address, unsigned long pfn,
			  unsigned long size, pgprot_t protection)
{
	struct bar *bar = bar_at(PFN_PHYS(pfn), size);
	struct shadow *shadow;
	pgoff_t first;

	/* Only a shared mapping of a file can be found again, to take its pages back. */
	if (!bar || !size || !vma->vm_file || !(vma->vm_flags & VM_MAYSHARE) ||
	    (vma->vm_flags & VM_MIXEDMAP))
		return -EINVAL;
	shadow = shadow_for(vma);
	if (shadow->gate && shadow->gate != bar->gate)
		return -EINVAL;
	shadow->gate = bar->gate;
	first = page_of(shadow, vma, address);
	add_extent(&shadow->extents, &(struct extent){
		.first = first,
		.last = first + PFN_UP(size) - 1,
		.first_pfn = pfn - PHYS_PFN(bar->given.far - bar->given.real),
		.cache = uncached_type(pgprot_val(protection)),
	});
	return 0;
}

int remap_far(struct vm_area_struct *vma, unsigned long address, unsigned long pfn,
	      unsigned long size, pgprot_t protection)
{
	int error;

	lock_shadows();
	error = add_far_extent(vma, address, pfn, size, protection);
	counters.refusals += !!error;
	unlock_shadows();
	return error;
}

vm_fault_t insert_far(struct vm_area_struct *vma, unsigned long address, unsigned long pfn,
		      pgprot_t protection)
{
	if (address < vma->vm_start || address >= vma->vm_end ||
	    remap_far(vma, address, pfn, PAGE_SIZE, protection))
		return VM_FAULT_SIGBUS;
	return VM_FAULT_NOPAGE;
}

/* Without these two, the next fault would undo a driver's own revocation. */
void revoke_in_mapping(struct address_space *mapping, loff_t start, loff_t length, int even_cows)
{
	pgoff_t first = PHYS_PFN((u64)start), count = PHYS_PFN((u64)length + PAGE_SIZE - 1);
	struct hlist_node *next;
	struct shadow *shadow;

	lock_shadows();
	for_each_shadow_of(shadow, next, mapping)
		remove_extents(&shadow->extents, first, count ? first + count - 1 : ULONG_MAX);
	unmap_mapping_range(mapping, start, length, even_cows);
	unlock_shadows();
}

void revoke_in_vma(struct vm_area_struct *vma, unsigned long address, unsigned long size)
{
	lock_shadows();
	if (size && is_shadowed(vma))
		remove_extents(&shadow_of(vma)->extents, linear_page_index(vma, address),
			       linear_page_index(vma, address + size - 1));
	zap_vma_ptes(vma, address, size);
	unlock_shadows();
}

/* A shadow lasts as long as its VMA, but from here on leaves each fault to the driver. */
void revoke_every_shadow(void)
{
	struct hlist_node *next;
	struct shadow *shadow;
	int bucket;

	list_for_each_entry(shadow, &with_pages, link)
		shadow->is_leaving = true;
	evict_leaving(&with_pages);
	hash_for_each_safe(shadows, bucket, next, shadow, by_mapping) {
		remove_extents(&shadow->extents, 0, ULONG_MAX);
		shadow->gate = NULL;
		if (shadow->unadopted)
			free_shadow(shadow);
	}
}
