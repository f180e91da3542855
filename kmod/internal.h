/* SPDX-License-Identifier: GPL-2.0 */
#ifndef BARSWAP_INTERNAL_H
#define BARSWAP_INTERNAL_H

#include <linux/ioport.h>
#include <linux/mutex.h>
#include <linux/notifier.h>

#include "barswap.h"

/* Guards every list. The functions below expect it held, and the notifier takes it. */
extern struct mutex barswap_lock;
extern struct notifier_block barswap_pci_notifier;

int barswap_check_range(const struct barswap_range *range, u64 alignment);

int barswap_describe(const struct barswap_device *request);
int barswap_forget(void);

int barswap_reserve(const struct barswap_range *range);
void barswap_drop_reservations(void);
u64 barswap_next_edge(u64 from, u64 limit);

int barswap_open_window(const struct barswap_range *range, u64 owner);
/* With no owner, it cuts off every window in the range. */
int barswap_revoke(const struct barswap_range *range, const u64 *owner);

/* This one needs no lock, and must have none: it waits for another process's memory map. */
int barswap_dup_mapping(struct barswap_mapping *request, void __user *reply);

#endif
