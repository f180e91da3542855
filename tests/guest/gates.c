/*
 * Works the gates of root ports from outside barswap. A port goes by its device number on bus 0.
 *
 *   gates trade PORT PORT             each gets the other's upper limit, behind the module's back
 *   gates time PORT PORT NODE NODE    prints the seconds of each way to swap and read, as JSON
 *   gates page PORT...                has the module page the 16 KiB BAR at 16 GiB behind each port
 *   gates stop                        stops that
 */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <linux/pci_regs.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/io.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "barswap_paging.h"

#define ADDRESS_PORT 0xcf8
#define DATA_PORT 0xcfc
#define GIB (1ULL << 30)
#define ROUNDS 9
/* QEMU does part of the work of a write some 10 ms later, so a round must last far longer than that. */
#define SWAPS_A_ROUND 400
#define READS_A_ROUND 20000000

typedef volatile uint32_t word;

static uint32_t read_config(int port, int offset)
{
	outl(1u << 31 | port << 11 | offset, ADDRESS_PORT);
	return inl(DATA_PORT);
}

static void set_limit(int port, uint32_t value)
{
	outl(1u << 31 | port << 11 | PCI_PREF_LIMIT_UPPER32, ADDRESS_PORT);
	outl(value, DATA_PORT);
	if (read_config(port, PCI_PREF_LIMIT_UPPER32) != value)
		errx(1, "port %d does not keep %#x", port, value);
}

/* The open one is closed first. */
static void trade(int a, int b)
{
	uint32_t of_a = read_config(a, PCI_PREF_LIMIT_UPPER32), of_b = read_config(b, PCI_PREF_LIMIT_UPPER32);

	if (of_a == of_b)
		errx(1, "neither port is open");
	set_limit(of_a > of_b ? a : b, of_a > of_b ? of_b : of_a);
	set_limit(of_a > of_b ? b : a, of_a > of_b ? of_a : of_b);
}

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

static word *map(const char *node)
{
	void *memory = mmap(NULL, 4096, PROT_READ, MAP_SHARED, open(node, O_RDONLY), 0);

	if (memory == MAP_FAILED)
		err(1, "%s", node);
	return memory;
}

static __attribute__((noinline)) double time_reads(word *memory)
{
	double began = now();

	for (int i = 0; i < READS_A_ROUND; i++)
		(void)*memory;
	return (now() - began) / READS_A_ROUND;
}

/* A list for each round: a swap by a fault, a bare one, a read of a routed die, and one of RAM. */
static void time_swaps(int a, int b, word *of_a, word *of_b)
{
	word *ordinary = mmap(NULL, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	for (int round = 0; round < ROUNDS; round++) {
		double began, by_fault, bare;
		uint32_t open, closed;

		(void)*of_b;
		began = now();
		for (int i = 0; i < SWAPS_A_ROUND; i++)
			(void)*(i % 2 ? of_b : of_a);
		by_fault = (now() - began) / SWAPS_A_ROUND;

		open = read_config(b, PCI_PREF_LIMIT_UPPER32);
		closed = read_config(a, PCI_PREF_LIMIT_UPPER32);
		began = now();
		for (int i = 0; i < SWAPS_A_ROUND; i++) {
			set_limit(i % 2 ? a : b, closed);
			set_limit(i % 2 ? b : a, open);
		}
		bare = (now() - began) / SWAPS_A_ROUND;
		usleep(100000);
		printf("%c[%g, %g, %g, %g]", round ? ',' : '[', by_fault, bare, time_reads(of_b), time_reads(ordinary));
	}
	puts("]");
}

static void control(unsigned long command, void *request)
{
	if (ioctl(open("/dev/barswap-paging", O_RDWR), command, request))
		err(1, "the module refuses");
}

/* The Nth gets the far address 64 + N GiB. */
static void page(int count, char **ports)
{
	struct barswap_paged_bridge bridges[count];
	struct barswap_paged_bar bars[count];

	for (int i = 0; i < count; i++) {
		int port = atoi(ports[i]), bus = read_config(port, PCI_PRIMARY_BUS) >> 8 & 0xff;

		bridges[i] = (struct barswap_paged_bridge){ .devfn = port << 3, .base_upper = 4, .open = 4, .closed = 1 };
		bars[i] = (struct barswap_paged_bar){ .bus = bus, .real = 16 * GIB, .far = (64 + i) * GIB, .size = 16384 };
	}
	control(BARSWAP_START_PAGING, &(struct barswap_page_table){ count, count, (uintptr_t)bridges, (uintptr_t)bars });
}

int main(int argc, char **argv)
{
	if (ioperm(ADDRESS_PORT, 8, 1))
		err(1, "ioperm");
	if (argc == 4 && !strcmp(argv[1], "trade"))
		trade(atoi(argv[2]), atoi(argv[3]));
	else if (argc == 6 && !strcmp(argv[1], "time"))
		time_swaps(atoi(argv[2]), atoi(argv[3]), map(argv[4]), map(argv[5]));
	else if (argc > 2 && !strcmp(argv[1], "page"))
		page(argc - 2, argv + 2);
	else if (argc == 2 && !strcmp(argv[1], "stop"))
		control(BARSWAP_STOP_PAGING, NULL);
	else
		errx(2, "usage: gates (trade PORT PORT | time PORT PORT NODE NODE | page PORT... | stop)");
	return 0;
}
