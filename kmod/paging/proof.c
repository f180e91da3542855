// SPDX-License-Identifier: GPL-2.0
/*
 * Trying each mechanism on this kernel before any driver depends on it. It only reads the dies.
 *
 * A hook that attaches can still be passed by, as when the compiler has inlined its function. So each
 * step is checked before anything is touched that would oops if it had failed.
 */
#include "internal.h"

#include <linux/mman.h>
#include <linux/uaccess.h>

#define PROOF_BYTES (2 * PAGE_SIZE)

static struct task_struct *prover;

static int require(bool condition, const char *what)
{
	if (!condition)
		pr_err("cannot page here, because this does not work: %s\n", what);
	return condition ? 0 : -EOPNOTSUPP;
}

static int prove_hold(void)
{
	bool is_held, has_ports;

	local_irq_disable();
	lock_gates();
	is_held = try_to_hold_others();
	has_ports = is_held && !check_ports();
	release_others(NULL, 0);
	unlock_gates();
	local_irq_enable();
	return require(is_held, "holding the other CPUs by NMI") ?:
	       require(has_ports, "reaching the bridges through port 0xcf8");
}

static int prove_kernel_read(struct bar *bar, void __iomem *(*map)(resource_size_t, unsigned long))
{
	void __iomem *address = map(bar->given.far, sizeof(u32));
	u64 failures = counters.failures;
	u32 word;
	int error;

	if (!address)
		return require(false, "ioremap() of a far address");
	error = require(!copy_from_kernel_nofault(&word, (void __force *)address, sizeof(word)),
			"a page fault on a kernel mapping");
	iounmap(address);
	report_failed_gate();
	return error ?: require(!gate_of_kernel_range((unsigned long)address, 1), "iounmap()") ?:
	       require(counters.failures == failures, "a gate");
}

static int prove_every_gate(void)
{
	struct bar *bar;
	int error = 0;

	for_each_bar(bar)
		error = error ?: prove_kernel_read(bar, ioremap);
	return error ?: prove_kernel_read(bars, ioremap_wc) ?: prove_kernel_read(bars, ioremap_uc) ?:
	       prove_kernel_read(bars, ioremap_wt) ?: prove_kernel_read(bars, ioremap_cache);
}

int map_for_proof(struct file *control, struct vm_area_struct *vma)
{
	if (current != READ_ONCE(prover))
		return -ENODEV;
	return remap_pfn_range(vma, vma->vm_start, PHYS_PFN(bars->given.far), PAGE_SIZE, vma->vm_page_prot);
}

static bool has_page(struct vm_area_struct *vma, pgoff_t page)
{
	bool is_there;

	lock_shadows();
	is_there = vma && gate_of_page(vma, page);
	unlock_shadows();
	return is_there;
}

static int prove_driver_calls(unsigned long address)
{
	struct vm_area_struct *vma;
	int error;

	mmap_read_lock(current->mm);
	vma = vma_lookup(current->mm, address);
	error = require(has_page(vma, 0), "remap_pfn_range() of a far address");
	if (!error) {
		vmf_insert_pfn(vma, address + PAGE_SIZE, PHYS_PFN(bars->given.far));
		error = require(has_page(vma, 1), "vmf_insert_pfn() of a far address");
		zap_vma_ptes(vma, address + PAGE_SIZE, PAGE_SIZE);
	}
	error = error ?: require(!has_page(vma, 1), "zap_vma_ptes()");
	mmap_read_unlock(current->mm);
	return error;
}

/*
 * Checks that a rival can be borrowed by the kernel, and then paged in, while the first BAR has a
 * user.
 */
static int prove_rivalry(void)
{
	u64 borrows = counters.borrows;
	struct bar *rival;
	int error;

	for_each_bar(rival)
		if (exclude_each_other(rival->gate, bars->gate))
			break;
	if (rival == bars + bar_count)
		return 0;
	error = prove_kernel_read(rival, ioremap) ?:
		require(counters.borrows == borrows + 1 && is_routed(bars->gate), "a borrow");
	if (error)
		return error;
	error = page_in(rival->gate, false);
	if (error != -EINTR)
		end_page_in();
	return error ?: require(!bars->gate->users && !is_routed(bars->gate), "a swap");
}

static bool can_read(u32 __user *address)
{
	u32 word;

	return !copy_from_user(&word, address, sizeof(word));
}

static int prove_user_reads(struct file *control, u32 __user *address)
{
	int error = require(can_read(address), "a page fault on a user mapping") ?: prove_rivalry();

	error = error ?: require(can_read(address) && is_routed(bars->gate), "taking a page back");
	unmap_mapping_range(control->f_mapping, 0, 0, true);
	return error ?: require(!can_read(address), "unmap_mapping_range()");
}

static int prove_user_mapping(struct file *control)
{
	unsigned long address;
	int error;

	WRITE_ONCE(prover, current);
	address = vm_mmap(control, 0, PROOF_BYTES, PROT_READ, MAP_SHARED, 0);
	WRITE_ONCE(prover, NULL);
	if (IS_ERR_VALUE(address))
		return require(false, "mmap() of a far address");
	error = prove_driver_calls(address) ?: prove_user_reads(control, (u32 __user *)address);
	vm_munmap(address, PROOF_BYTES);
	return error;
}

int prove_paging(struct file *control)
{
	return prove_hold() ?: prove_every_gate() ?: prove_user_mapping(control);
}
