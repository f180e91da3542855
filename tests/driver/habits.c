// SPDX-License-Identifier: GPL-2.0
/*
 * With habit_ms, the driver also touches its dies' big BARs by itself, as NVIDIA's may: from a hard
 * timer, and from a thread that holds a spinlock with interrupts off. Each read is checked.
 * testgpu.c includes this file.
 */
#include <linux/dma-mapping.h>
#include <linux/hrtimer.h>
#include <linux/kthread.h>
#include <linux/random.h>

#include "habits.h"

/* Offsets in the big BAR, clear of the words that programs use. */
#define HABIT_AREA	0x80000
#define HABIT_BYTES	SZ_16K
#define TIMER_WORD	0x0
#define LOCKED_WORD	0x40
#define STRADDLING_WORD	0xffe
#define BLOCK		0x2000
#define LANDING		0x3000
#define BLOCK_WORDS	80

static unsigned int habit_ms;
module_param(habit_ms, uint, 0444);
MODULE_PARM_DESC(habit_ms, "Touch a die this often from a timer, and as often under a spinlock");

static bool habits_rest;
module_param(habits_rest, bool, 0644);
MODULE_PARM_DESC(habits_rest, "Touch no die for now");

static unsigned long habit_checks, habit_errors;
module_param(habit_checks, ulong, 0444);
module_param(habit_errors, ulong, 0644);

struct habit {
	void __iomem *head, *uncached, *combined;
	u32 signature, timer_word;
};

static DEFINE_SPINLOCK(habit_lock);
static struct habit *habits[MINORS];
static struct hrtimer habit_timer;
static struct task_struct *habit_thread;

static void expect(u32 found, u32 wanted)
{
	habit_checks++;
	if (found != wanted && ++habit_errors < 4)
		pr_info(NAME ": found %08x for %08x\n", found, wanted);
}

static struct habit *any_habit(void)
{
	int first = get_random_u32() % MINORS;

	for (int i = 0; i < MINORS && !READ_ONCE(habits_rest); i++)
		if (habits[(first + i * 7) % MINORS])
			return habits[(first + i * 7) % MINORS];
	return NULL;
}

static enum hrtimer_restart on_habit_timer(struct hrtimer *timer)
{
	struct habit *die;

	spin_lock(&habit_lock);
	die = any_habit();
	if (die) {
		expect(readl(die->uncached + TIMER_WORD), die->timer_word);
		writel(++die->timer_word, die->uncached + TIMER_WORD);
	}
	spin_unlock(&habit_lock);
	hrtimer_forward_now(timer, ms_to_ktime(habit_ms));
	return HRTIMER_RESTART;
}

/* One instruction copies from one die to another, and one more compares the two. */
static void copy_between(struct habit *from, struct habit *to, u32 round)
{
	void __iomem *source = from->combined + BLOCK, *destination = to->uncached + LANDING;
	unsigned long count = BLOCK_WORDS;
	u32 block[BLOCK_WORDS];
	bool are_equal;

	for (int i = 0; i < BLOCK_WORDS; i++)
		block[i] = from->signature + (round << 16) + (i << 8);
	memcpy_toio(source, block, sizeof(block));
	asm volatile("rep movsl" : "+D"(destination), "+S"(source), "+c"(count) : : "memory");
	expect(readl(to->uncached + LANDING + sizeof(block) - 4), block[BLOCK_WORDS - 1]);

	writel(0, to->uncached + LANDING + 4 * 70);
	source = from->combined + BLOCK;
	destination = to->uncached + LANDING;
	count = BLOCK_WORDS;
	asm volatile("repe cmpsl" : "+D"(destination), "+S"(source), "+c"(count), "=@ccz"(are_equal) : : "memory");
	expect(count << 1 | are_equal, (BLOCK_WORDS - 71) << 1);
}

static void touch(struct habit *die, struct habit *other, u32 round)
{
	u32 word = die->signature + (round << 16);

	switch (round % 8) {
	case 0:
		writel(word, die->uncached + LOCKED_WORD);
		asm volatile("incl (%0)" : : "r"(die->uncached + LOCKED_WORD) : "memory", "cc");
		expect(readl(die->uncached + LOCKED_WORD), word + 1);
		break;
	case 1:
		writel(word, die->combined + STRADDLING_WORD);
		expect(readl(die->uncached + STRADDLING_WORD), word);
		break;
	case 2:
		copy_between(die, other, round);
		break;
	default:
		expect(readl(die->head), die->signature);
	}
}

static int keep_habits(void *unused)
{
	for (u32 round = 0; !kthread_should_stop(); round++) {
		struct habit *die, *other;

		spin_lock_irq(&habit_lock);
		die = any_habit();
		other = any_habit();
		if (die && other)
			touch(die, other, round);
		spin_unlock_irq(&habit_lock);
		msleep(habit_ms);
	}
	return 0;
}

static int begin_habits_of(struct gpu *gpu)
{
	struct device *dev = &gpu->dev->dev;
	struct habit *die;

	if (!habit_ms)
		return 0;
	die = devm_kzalloc(dev, sizeof(*die), GFP_KERNEL);
	if (!die)
		return -ENOMEM;
	/* So large a mapping is made of large pages. */
	die->head = devm_ioremap(dev, gpu->base, SZ_4M);
	die->uncached = devm_ioremap(dev, gpu->base + HABIT_AREA, HABIT_BYTES);
	die->combined = devm_ioremap_wc(dev, gpu->base + HABIT_AREA, HABIT_BYTES);
	if (!die->head || !die->uncached || !die->combined)
		return -ENOMEM;
	die->signature = gpu->signature;
	die->timer_word = gpu->signature << 24;
	writel(die->timer_word, die->uncached + TIMER_WORD);
	spin_lock_irq(&habit_lock);
	habits[gpu->minor] = die;
	spin_unlock_irq(&habit_lock);
	return 0;
}

static void end_habits_of(struct gpu *gpu)
{
	spin_lock_irq(&habit_lock);
	habits[gpu->minor] = NULL;
	spin_unlock_irq(&habit_lock);
}

static void begin_habits(void)
{
	if (!habit_ms)
		return;
	hrtimer_init(&habit_timer, CLOCK_MONOTONIC, HRTIMER_MODE_REL_HARD);
	habit_timer.function = on_habit_timer;
	hrtimer_start(&habit_timer, ms_to_ktime(habit_ms), HRTIMER_MODE_REL_HARD);
	habit_thread = kthread_run(keep_habits, NULL, NAME "-habits");
}

static void end_habits(void)
{
	if (!habit_ms)
		return;
	hrtimer_cancel(&habit_timer);
	if (!IS_ERR(habit_thread))
		kthread_stop(habit_thread);
}

static long is_followed(unsigned long address)
{
	struct vm_area_struct *vma;
	long error;

	mmap_read_lock(current->mm);
	vma = vma_lookup(current->mm, address);
#if LINUX_VERSION_CODE >= KERNEL_VERSION(6, 12, 0)
	{
		struct follow_pfnmap_args found = { .vma = vma, .address = address };

		error = follow_pfnmap_start(&found);
		if (!error)
			follow_pfnmap_end(&found);
	}
#else
	error = follow_pfn(vma, address, &address);
#endif
	mmap_read_unlock(current->mm);
	return !error;
}

static long replace_operations(unsigned long address)
{
	mmap_write_lock(current->mm);
	vma_lookup(current->mm, address)->vm_ops = &mapping_operations;
	mmap_write_unlock(current->mm);
	return 0;
}

static long gpu_ioctl(struct file *file, unsigned int command, unsigned long value)
{
	struct gpu *gpu = file->private_data;
	struct device *dev = &gpu->dev->dev;
	void __iomem *landing;

	if (!habit_ms)
		return -ENOTTY;
	landing = habits[gpu->minor]->head + SZ_512K + HABIT_BYTES;
	switch (command) {
	case TESTGPU_REVOKE:
		unmap_mapping_range(file->f_mapping, 0, 0, true);
		return 0;
	case TESTGPU_COUNT_FAULTS:
		return atomic_read(&gpu->faults);
	case TESTGPU_FOLLOW:
		return is_followed(value);
	case TESTGPU_BOUNCE:
		if (copy_from_user((void __force *)landing, (void __user *)value, TESTGPU_BOUNCE_BYTES) ||
		    copy_to_user((void __user *)value + PAGE_SIZE, (void __force *)landing, TESTGPU_BOUNCE_BYTES))
			return -EFAULT;
		return 0;
	case TESTGPU_MAP_FOR_DMA:
		return !dma_mapping_error(dev, dma_map_resource(dev, gpu->base, PAGE_SIZE, DMA_TO_DEVICE, 0));
	case TESTGPU_REPLACE_OPERATIONS:
		return replace_operations(value);
	}
	return -ENOTTY;
}
