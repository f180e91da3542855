// SPDX-License-Identifier: GPL-2.0
/*
 * What a driver has mapped, as runs of a file's pages. Its calls cannot fail here, so no allocation
 * may.
 */
#include "internal.h"

#include <linux/interval_tree_generic.h>
#include <linux/slab.h>

#define FIRST(extent) ((extent)->first)
#define LAST(extent) ((extent)->last)
INTERVAL_TREE_DEFINE(struct extent, node, pgoff_t, subtree_last, FIRST, LAST, static inline, tree)

struct extent *extent_at(struct rb_root_cached *extents, pgoff_t page)
{
	return tree_iter_first(extents, page, page);
}

/* Returns the first extent in the range if `after` is NULL. */
struct extent *next_extent(struct rb_root_cached *extents, struct extent *after, pgoff_t first, pgoff_t last)
{
	return after ? tree_iter_next(after, first, last) : tree_iter_first(extents, first, last);
}

/* Adds the pages of `model` from `first` to `last`, moved by `shift`. */
static void insert_part(struct rb_root_cached *extents, const struct extent *model, pgoff_t first,
			pgoff_t last, long shift)
{
	struct extent *extent = kmalloc(sizeof(*extent), GFP_KERNEL | __GFP_NOFAIL);

	extent->first = first + shift;
	extent->last = last + shift;
	extent->first_pfn = model->first_pfn + (first - model->first);
	extent->cache = model->cache;
	tree_insert(extent, extents);
}

void remove_extents(struct rb_root_cached *extents, pgoff_t first, pgoff_t last)
{
	struct extent *extent;

	while ((extent = tree_iter_first(extents, first, last))) {
		tree_remove(extent, extents);
		if (extent->first < first)
			insert_part(extents, extent, extent->first, first - 1, 0);
		if (extent->last > last)
			insert_part(extents, extent, last + 1, extent->last, 0);
		kfree(extent);
	}
}

static bool is_in_line(const struct extent *a, const struct extent *b)
{
	return a && a->cache == b->cache && a->first_pfn - a->first == b->first_pfn - b->first;
}

/* Drivers map a page at a time, so neighbours are joined. */
void add_extent(struct rb_root_cached *extents, const struct extent *new)
{
	struct extent *before, *after, joined = *new;

	remove_extents(extents, new->first, new->last);
	before = new->first ? extent_at(extents, new->first - 1) : NULL;
	after = extent_at(extents, new->last + 1);
	if (is_in_line(after, new)) {
		joined.last = after->last;
		tree_remove(after, extents);
		kfree(after);
	}
	if (!is_in_line(before, new)) {
		insert_part(extents, &joined, joined.first, joined.last, 0);
		return;
	}
	tree_remove(before, extents);
	before->last = joined.last;
	tree_insert(before, extents);
}

void copy_extents(struct rb_root_cached *to, struct rb_root_cached *from, long shift)
{
	struct extent *extent = tree_iter_first(from, 0, ULONG_MAX);

	for (; extent; extent = tree_iter_next(extent, 0, ULONG_MAX))
		insert_part(to, extent, extent->first, extent->last, shift);
}
