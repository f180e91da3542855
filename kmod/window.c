// SPDX-License-Identifier: GPL-2.0
/* Descriptors that map a range of physical addresses until they are revoked. */
#include <linux/anon_inodes.h>
#include <linux/file.h>
#include <linux/io.h>
#include <linux/mm.h>
#include <linux/module.h>
#include <linux/slab.h>

#include "internal.h"

struct window {
	struct list_head link;
	struct barswap_range range;
	u64 owner;
	struct address_space mapping;	/* its own, so that revoking unmaps no other window */
	struct rw_semaphore faults;	/* read-held from the check until the page is in */
	bool revoked;
	struct list_head pieces;
};

/* A part of a window that PAT, where faults look up their type, knows as write-combined. */
struct piece {
	struct list_head link;
	u64 start, size;
};

static LIST_HEAD(windows);

/*
 * The type is claimed in pieces, because PAT warns of a range that crosses the edge of an iomem
 * entry.
 */
static int claim_memory_type(struct window *window)
{
	u64 at = window->range.start, end = at + window->range.size;

	while (at < end) {
		struct piece *piece = kmalloc(sizeof(*piece), GFP_KERNEL);
		int error;

		if (!piece)
			return -ENOMEM;
		piece->start = at;
		piece->size = barswap_next_edge(at, end) - at;
		error = arch_io_reserve_memtype_wc(piece->start, piece->size);
		if (error) {
			kfree(piece);
			return error;
		}
		list_add(&piece->link, &window->pieces);
		at += piece->size;
	}
	return 0;
}

static void free_memory_type(struct window *window)
{
	struct piece *piece, *next;

	list_for_each_entry_safe(piece, next, &window->pieces, link) {
		arch_io_free_memtype_wc(piece->start, piece->size);
		list_del(&piece->link);
		kfree(piece);
	}
}

static vm_fault_t window_fault(struct vm_fault *fault)
{
	struct window *window = fault->vma->vm_file->private_data;
	vm_fault_t result = VM_FAULT_SIGBUS;

	down_read(&window->faults);
	/* A far address means nothing once paging has stopped. */
	if (!window->revoked && fault->pgoff < PHYS_PFN(window->range.size) &&
	    window->range.start <= iomem_resource.end)
		result = vmf_insert_pfn(fault->vma, fault->address,
					PHYS_PFN(window->range.start) + fault->pgoff);
	up_read(&window->faults);
	return result;
}

static const struct vm_operations_struct mapping_operations = { .fault = window_fault };

static int window_mmap(struct file *file, struct vm_area_struct *vma)
{
	const vm_flags_t flags = VM_IO | VM_PFNMAP | VM_DONTEXPAND | VM_DONTDUMP;
	struct window *window = file->private_data;
	unsigned long pages = PHYS_PFN(window->range.size);

	if (READ_ONCE(window->revoked))
		return -ENODEV;
	if (!(vma->vm_flags & VM_SHARED) || vma->vm_pgoff > pages ||
	    vma_pages(vma) > pages - vma->vm_pgoff)
		return -EINVAL;
#ifdef BARSWAP_HAS_VM_FLAGS_SET
	vm_flags_set(vma, flags);
#else
	vma->vm_flags |= flags;
#endif
	vma->vm_page_prot = pgprot_writecombine(vma->vm_page_prot);
	vma->vm_ops = &mapping_operations;
	return 0;
}

static int window_release(struct inode *inode, struct file *file)
{
	struct window *window = file->private_data;

	mutex_lock(&barswap_lock);
	list_del(&window->link);
	mutex_unlock(&barswap_lock);
	free_memory_type(window);
	kfree(window);
	return 0;
}

static const struct file_operations window_operations = {
	.owner = THIS_MODULE,
	.mmap = window_mmap,
	.release = window_release,
};

int barswap_open_window(const struct barswap_range *range, u64 owner)
{
	struct window *window = kzalloc(sizeof(*window), GFP_KERNEL);
	struct file *file;
	int fd;

	if (!window)
		return -ENOMEM;
	window->range = *range;
	window->owner = owner;
	init_rwsem(&window->faults);
	INIT_LIST_HEAD(&window->pieces);
	fd = claim_memory_type(window) ?: get_unused_fd_flags(O_CLOEXEC);
	if (fd < 0)
		goto fail;
	file = anon_inode_getfile("[barswap-window]", &window_operations, window, O_RDWR);
	if (IS_ERR(file)) {
		put_unused_fd(fd);
		fd = PTR_ERR(file);
		goto fail;
	}
	address_space_init_once(&window->mapping);
	window->mapping.host = file_inode(file);
	window->mapping.a_ops = file->f_mapping->a_ops;
	file->f_mapping = &window->mapping;
	list_add(&window->link, &windows);
	fd_install(fd, file);
	return fd;
fail:
	free_memory_type(window);
	kfree(window);
	return fd;
}

static void revoke(struct window *window)
{
	down_write(&window->faults);
	WRITE_ONCE(window->revoked, true);
	up_write(&window->faults);
	unmap_mapping_range(&window->mapping, 0, 0, true);
	/* This is done now, because the holder may never close it. */
	free_memory_type(window);
}

void barswap_revoke_owner(u64 owner)
{
	struct window *window;

	list_for_each_entry(window, &windows, link)
		if (window->owner == owner)
			revoke(window);
}

void barswap_revoke_range(const struct barswap_range *range)
{
	struct window *window;

	list_for_each_entry(window, &windows, link)
		if (window->range.start < range->start + range->size &&
		    range->start < window->range.start + window->range.size)
			revoke(window);
}
