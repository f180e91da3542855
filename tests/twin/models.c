// SPDX-License-Identifier: GPL-2.0
/* The kinds of card. A strap's bits outside its field and bit 31 are made up, to be preserved. */
#include "twin.h"

static const struct model models[] = {
	{
		.name = "k80",
		.id = 0x102d10de, .subsystem = 0x106c10de, .chip = 0x0f22d0a1,
		.dies = 2, .size = 8,
		.straps = { { 0x80400096 | 8 << 14, GENMASK(17, 14) } },
	},
	{
		/* This layout is the one that envytools documents. Nobody has shrunk a real P40 by it. */
		.name = "p40",
		.id = 0x1b3810de, .subsystem = 0x11d910de, .chip = 0x132000a1,
		.dies = 1, .size = 9,
		.straps = {
			{ 0x00400096 | 2 << 14, GENMASK(15, 14), BIT(31) },
			{ 0x00810015 | 7 << 20, GENMASK(22, 20), BIT(31) },
		},
	},
	{
		.name = "resizable",
		.id = 0x20b510de, .subsystem = 0x153310de, .chip = 0x170000a1,
		.dies = 1, .size = 9,
		.straps = { { 0x00400096 }, { 0x00810015 } },
		.resizable = true,
	},
};

const struct model *model_named(const char *name)
{
	int i;

	for (i = 0; i < ARRAY_SIZE(models); i++)
		if (!strcmp(models[i].name, name))
			return &models[i];
	return NULL;
}
