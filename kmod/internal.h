/* SPDX-License-Identifier: GPL-2.0 */
#ifndef BARSWAP_INTERNAL_H
#define BARSWAP_INTERNAL_H

#include <linux/ioport.h>
#include <linux/mutex.h>
#include <linux/pci.h>

#include "barswap.h"

#ifndef BARSWAP_HAS_LINUX_5_8_CALLS
#error "barswap's module needs Linux 5.8 or later"
#endif

/* This guards every list. The functions below expect it held, and the notifier takes it. */
extern struct mutex barswap_lock;

bool barswap_has_ram(const struct barswap_range *range);
int barswap_check_range(const struct barswap_range *range, u64 alignment);
bool barswap_lock_briefly(struct device *dev);

int barswap_describe(struct pci_dev *dev, const struct barswap_device *request);
int barswap_forget(void);
void barswap_follow_described(struct pci_dev *dev, unsigned long event);

int barswap_manage(struct pci_dev *dev);
void barswap_release_managed(void);
void barswap_follow_managed(struct pci_dev *dev, unsigned long event);
int barswap_write_config(struct pci_dev *dev, u32 offset, u32 value);
int barswap_access_strap(struct pci_dev *dev, u32 offset, u32 *value, bool is_write);

/* Under lockdown, these two must allow each window and each description. */
bool barswap_is_locked_down(void);
int barswap_check_window(const struct barswap_range *range);
int barswap_check_description(struct pci_dev *dev, int place, const struct barswap_range *range);

int barswap_reserve(const struct barswap_range *range);
void barswap_drop_reservations(void);
u64 barswap_next_edge(u64 from, u64 limit);

int barswap_open_window(const struct barswap_range *range, u64 owner);
void barswap_revoke_owner(u64 owner);
void barswap_revoke_range(const struct barswap_range *range);

#endif
