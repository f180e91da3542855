// SPDX-License-Identifier: GPL-2.0
/* /proc/k80twin: each die's state, and what was done that could harm a real card. */
#include <linux/proc_fs.h>
#include <linux/seq_file.h>

#include "twin.h"

static const char *const names[VIOLATIONS] = {
	[OTHER_BITS] = "other_bits",
	[ODD_SIZE] = "odd_size",
	[GREW_LIVE] = "grew_live",
	[SIZED_LIVE] = "sized_live",
	[RESIZED_LIVE] = "resized_live",
};

static unsigned int counts[VIOLATIONS];

void violate(struct die *die, enum violation kind)
{
	counts[kind]++;
	pr_warn("k80twin: die %td: %s\n", die - dies, names[kind]);
}

static int show(struct seq_file *out, void *unused)
{
	unsigned int i, total = 0;
	unsigned long flags;

	raw_spin_lock_irqsave(&twin_lock, flags);
	for (i = 0; i < die_count; i++) {
		struct die *die = &dies[i];

		notice_straps(die);
		seq_printf(out, "die %u 0000:%02x:00.0 strap 0x%08x bar1_mib %llu resets %u", i,
			   die->bus, die->straps[0], bar1_size(die) >> 20, die->resets);
		seq_printf(out, " second_strap 0x%08x\n", die->straps[1]);
	}
	for (i = 0; i < VIOLATIONS; i++) {
		seq_printf(out, "%s %u\n", names[i], counts[i]);
		total += counts[i];
	}
	raw_spin_unlock_irqrestore(&twin_lock, flags);
	seq_printf(out, "violations %u\n", total);
	return 0;
}

int publish_report(void)
{
	return proc_create_single("k80twin", 0444, NULL, show) ? 0 : -ENOMEM;
}
