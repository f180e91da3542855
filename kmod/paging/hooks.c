// SPDX-License-Identifier: GPL-2.0
/*
 * The kernel's functions that paging takes over. ftrace shows each call to a chooser, which names a
 * function to run in its place, or none.
 *
 * A way to map memory that is not here is loud and harmless: a far address makes ioremap() fail, and
 * a page table entry that holds one is a fault.
 */
#include "internal.h"

#include <linux/delay.h>
#include <linux/dma-mapping.h>
#include <linux/ftrace.h>

/* A call's first four arguments, and where it came from. */
struct call {
	unsigned long first, second, third, fourth;
	unsigned long caller;
};

static long return_null(void)
{
	return 0;
}

static long return_invalid(void)
{
	return -EINVAL;
}

static long return_sigbus(void)
{
	return VM_FAULT_SIGBUS;
}

static long return_dma_error(void)
{
	return DMA_MAPPING_ERROR;
}

static void *refuse(void *with)
{
	counters.refusals++;
	return with;
}

/* A slot's own address names no die, so only this module may map it. */
static void *by_address(const struct call *call, u64 address, u64 size, void *if_far, void *refusal)
{
	if (is_far(address))
		return if_far;
	if (is_in_a_slot(address, size) && !within_module(call->caller, THIS_MODULE))
		return refuse(refusal);
	return NULL;
}

static void __iomem *map_uncached_minus(u64 far, unsigned long size)
{
	return map_far(far, size, UNCACHED_MINUS);
}

static void __iomem *map_uncached(u64 far, unsigned long size)
{
	return map_far(far, size, UNCACHED);
}

static void __iomem *map_write_combined(u64 far, unsigned long size)
{
	return map_far(far, size, WRITE_COMBINED);
}

static void __iomem *map_with_protection(u64 far, unsigned long size, unsigned long protection)
{
	return map_far(far, size, uncached_type(protection));
}

static void *at_ioremap(const struct call *call)
{
	return by_address(call, call->first, call->second, map_uncached_minus, return_null);
}

static void *at_ioremap_uc(const struct call *call)
{
	return by_address(call, call->first, call->second, map_uncached, return_null);
}

static void *at_ioremap_wc(const struct call *call)
{
	return by_address(call, call->first, call->second, map_write_combined, return_null);
}

static void *at_ioremap_prot(const struct call *call)
{
	return by_address(call, call->first, call->second, map_with_protection, return_null);
}

static void *at_iounmap(const struct call *call)
{
	return gate_of_kernel_range(call->first, 1) ? unmap_far : NULL;
}

static void *at_exception(const struct call *call)
{
	bool is_ours = is_our_exception((void *)call->first, call->second, call->third, call->fourth);

	return is_ours ? handle_exception : NULL;
}

static void *at_remap(const struct call *call)
{
	return by_address(call, PFN_PHYS(call->third), call->fourth, remap_far, return_invalid);
}

static void *at_insert(const struct call *call)
{
	return by_address(call, PFN_PHYS(call->third), PAGE_SIZE, insert_far, return_sigbus);
}

#ifdef CONFIG_TRANSPARENT_HUGEPAGE
static long return_fallback(void)
{
	return VM_FAULT_FALLBACK;
}

/* Some kernels keep flags in the top bits of this PFN, which the shift drops. */
static void *at_insert_huge(const struct call *call)
{
	return by_address(call, PFN_PHYS(call->second), PAGE_SIZE, return_fallback, return_sigbus);
}
#endif

static void *at_end_of_mmap(const struct call *call)
{
	return awaits_adoption((void *)call->first) ? adopt_after_mmap : NULL;
}

static void *at_unmap_mapping(const struct call *call)
{
	return has_shadows((void *)call->first) && !holds_shadows_lock() ? revoke_in_mapping : NULL;
}

static void *at_zap(const struct call *call)
{
	return is_shadowed((void *)call->first) && !holds_shadows_lock() ? revoke_in_vma : NULL;
}

/*
 * Another device's DMA raises no fault, so it would be lost, or land in whichever die has the slot.
 */
static void *at_dma_map(const struct call *call)
{
	if (is_far(call->second) || is_in_a_slot(call->second, call->third))
		return refuse(return_dma_error);
	return NULL;
}

/* A present page holds the slot's address. */
static void *at_follow(const struct call *call)
{
#ifdef BARSWAP_HAS_FOLLOW_PFNMAP
	struct vm_area_struct *vma = ((struct follow_pfnmap_args *)call->first)->vma;
#else
	struct vm_area_struct *vma = (void *)call->first;
#endif

	return is_shadowed(vma) ? refuse(return_invalid) : NULL;
}

#ifdef BARSWAP_HAS_FOLLOW_PTE_OF_MM
static void *at_follow_in_mm(const struct call *call)
{
	return is_shadowed(vma_lookup((void *)call->first, call->second)) ? refuse(return_invalid) : NULL;
}
#endif

static struct hook {
	const char *name;
	void *(*choose)(const struct call *call);
	struct ftrace_ops ftrace;
} hooks[] = {
	{ "fixup_exception", at_exception },
	{ "ioremap", at_ioremap },
	{ "ioremap_cache", at_ioremap },
	{ "ioremap_wt", at_ioremap },
	{ "ioremap_uc", at_ioremap_uc },
	{ "ioremap_wc", at_ioremap_wc },
	{ "ioremap_prot", at_ioremap_prot },
	{ "iounmap", at_iounmap },
	{ "remap_pfn_range", at_remap },
	{ "vmf_insert_pfn_prot", at_insert },
#ifdef CONFIG_TRANSPARENT_HUGEPAGE
	{ "vmf_insert_pfn_p[mu]d*", at_insert_huge },
#endif
	{ "uprobe_mmap", at_end_of_mmap },
	{ "unmap_mapping_range", at_unmap_mapping },
	{ "zap_vma_ptes", at_zap },
	{ "dma_map_resource", at_dma_map },
#ifdef BARSWAP_HAS_FOLLOW_PFN
	{ "follow_pfn", at_follow },
#endif
#if defined(BARSWAP_HAS_FOLLOW_PFNMAP)
	{ "follow_pfnmap_start", at_follow },
#elif defined(BARSWAP_HAS_FOLLOW_PTE_OF_MM)
	{ "follow_pte", at_follow_in_mm },
#else
	{ "follow_pte", at_follow },
#endif
};

static int attached_count;

static void notrace on_call(unsigned long ip, unsigned long caller, struct ftrace_ops *ftrace,
			    struct ftrace_regs *saved)
{
	struct pt_regs *regs = ftrace_get_regs(saved);
	struct call call = { regs->di, regs->si, regs->dx, regs->cx, caller };
	void *replacement;

	rcu_read_lock();
	replacement = container_of(ftrace, struct hook, ftrace)->choose(&call);
	rcu_read_unlock();
	if (replacement)
		regs->ip = (unsigned long)replacement;
}

static int attach(struct hook *hook)
{
	char name[KSYM_NAME_LEN];
	int error;

	hook->ftrace.func = on_call;
	/* With PERMANENT, nobody can turn ftrace off. */
	hook->ftrace.flags = FTRACE_OPS_FL_SAVE_REGS | FTRACE_OPS_FL_IPMODIFY | FTRACE_OPS_FL_PERMANENT;
	strscpy(name, hook->name, sizeof(name));
	error = ftrace_set_filter(&hook->ftrace, name, strlen(name), true) ?:
		register_ftrace_function(&hook->ftrace);
	if (error) {
		pr_err("cannot hook %s (error %d), so this kernel cannot page\n", hook->name, error);
		ftrace_free_filter(&hook->ftrace);
	}
	return error;
}

int attach_hooks(void)
{
	for (; attached_count < ARRAY_SIZE(hooks); attached_count++) {
		if (attach(&hooks[attached_count])) {
			detach_hooks();
			return -EOPNOTSUPP;
		}
	}
	return 0;
}

void detach_hooks(void)
{
	while (attached_count) {
		struct ftrace_ops *ftrace = &hooks[--attached_count].ftrace;

		unregister_ftrace_function(ftrace);
		ftrace_free_filter(ftrace);
	}
	/*
	 * A call that was sent here has now ended or fallen asleep, which it does only for this
	 * lock.
	 */
	synchronize_rcu_tasks();
	while (is_shadows_lock_wanted())
		msleep(1);
	synchronize_rcu_tasks();
}
