// SPDX-License-Identifier: GPL-2.0
/*
 * MOVS and CMPS have two operands in memory, whose dies may never be routed together. STOS is just
 * long.
 */
#include "internal.h"

#include <linux/jhash.h>

enum { MOVS = 0xa4, CMPS = 0xa6, STOS = 0xaa };
enum { OPERAND_SIZE = 0x66, REPEAT_WHILE_UNEQUAL = 0xf2, REPEAT_WHILE_EQUAL = 0xf3 };

#define REX_WIDE 8
#define ARITHMETIC_FLAGS \
	(X86_EFLAGS_CF | X86_EFLAGS_PF | X86_EFLAGS_AF | X86_EFLAGS_ZF | X86_EFLAGS_SF | X86_EFLAGS_OF)

/* Decodes 64-bit code. An instruction with a segment or a 32-bit address does not count. */
bool decode_string(const u8 *code, struct string_instruction *instruction)
{
	int at = 0, width = 4;

	instruction->repeat = 0;
	for (; at < LONGEST_STRING_INSTRUCTION - 2; at++) {
		if (code[at] == REPEAT_WHILE_EQUAL || code[at] == REPEAT_WHILE_UNEQUAL)
			instruction->repeat = code[at];
		else if (code[at] == OPERAND_SIZE)
			width = 2;
		else
			break;
	}
	if ((code[at] & 0xf0) == 0x40)
		width = code[at++] & REX_WIDE ? 8 : width;
	instruction->opcode = code[at] & ~1;
	instruction->width = code[at] & 1 ? width : 1;
	instruction->length = at + 1;
	return instruction->opcode == MOVS || instruction->opcode == CMPS || instruction->opcode == STOS;
}

/*
 * Returns the bytes until either operand leaves its page. A fault then stops the instruction where
 * it would have.
 */
unsigned long string_room(const struct pt_regs *regs)
{
	return PAGE_SIZE - max(offset_in_page(regs->si), offset_in_page(regs->di));
}

/*
 * Returns how many bytes can go through a buffer at once, with the result of one element at a time.
 */
static unsigned long stretch(const struct pt_regs *regs, const struct string_instruction *instruction,
			     unsigned long most)
{
	if (!instruction->repeat || (regs->flags & X86_EFLAGS_DF))
		return instruction->width;
	/* A copy may read what it has just written. */
	if (instruction->opcode == MOVS)
		most = min(most, regs->di - regs->si);
	return clamp(most / instruction->width, 1UL, regs->cx) * instruction->width;
}

/*
 * Shifted to the top of a word, elements of any width give the flags that they would by themselves.
 */
static unsigned long flags_of_comparison(const u8 *source, const u8 *destination, int width)
{
	unsigned long a = 0, b = 0, flags, low_flags;

	memcpy(&a, source, width);
	memcpy(&b, destination, width);
	asm("cmp %2, %1; pushf; pop %0" : "=r"(low_flags) : "r"(a), "r"(b) : "cc");
	a <<= 64 - 8 * width;
	b <<= 64 - 8 * width;
	asm("cmp %2, %1; pushf; pop %0" : "=r"(flags) : "r"(a), "r"(b) : "cc");
	/* These two depend on the lowest byte alone. */
	return (flags & ARITHMETIC_FLAGS & ~(X86_EFLAGS_PF | X86_EFLAGS_AF)) |
	       (low_flags & (X86_EFLAGS_PF | X86_EFLAGS_AF));
}

/* Returns how many bytes it has got through, and whether the last element ends the repetition. */
static unsigned long compare(struct pt_regs *regs, const struct string_instruction *instruction,
			     const u8 *source, const u8 *destination, unsigned long bytes, bool *is_over)
{
	unsigned long done = 0, flags;

	do {
		flags = flags_of_comparison(source + done, destination + done, instruction->width);
		done += instruction->width;
		*is_over = !!(flags & X86_EFLAGS_ZF) != (instruction->repeat == REPEAT_WHILE_EQUAL);
	} while (done < bytes && !*is_over);
	regs->flags = (regs->flags & ~ARITHMETIC_FLAGS) | flags;
	return done;
}

/*
 * Does the next stretch, of about `size` bytes at most. The buffer holds twice that, and 16 at
 * least.
 */
bool emulate_string(struct pt_regs *regs, const struct string_instruction *instruction, u8 *buffer,
		    unsigned long size, transfer_fn *transfer)
{
	unsigned long bytes = stretch(regs, instruction, size);
	int width = instruction->width;
	bool is_over = !instruction->repeat;
	long distance;

	if (instruction->opcode == STOS) {
		for (unsigned long at = 0; at < bytes; at++)
			buffer[at] = regs->ax >> 8 * (at % width);
	} else if (!transfer(regs, regs->si, buffer, bytes, width, false)) {
		return false;
	}
	if (instruction->opcode == CMPS) {
		if (!transfer(regs, regs->di, buffer + bytes, bytes, width, false))
			return false;
		bytes = compare(regs, instruction, buffer, buffer + bytes, bytes, &is_over);
	} else if (!transfer(regs, regs->di, buffer, bytes, width, true)) {
		return false;
	}

	distance = regs->flags & X86_EFLAGS_DF ? -bytes : bytes;
	regs->di += distance;
	if (instruction->opcode != STOS)
		regs->si += distance;
	if (instruction->repeat)
		regs->cx -= bytes / width;
	if (is_over || !instruction->repeat || !regs->cx)
		regs->ip += instruction->length;
	return true;
}

/*
 * Two faults with the same fingerprint are of one instruction, which has got no further. It is
 * never 0.
 */
u32 fingerprint(const struct pt_regs *regs)
{
	u32 place = jhash_3words(regs->ip, regs->sp, current->pid, 0);

	return jhash(regs, offsetof(struct pt_regs, orig_ax), place) | 1;
}
