/*
 * A stand-in for an inference engine that knows nothing of barswap. Each step uses its dies'
 * windows for 5 ms, and then waits 200 ms for the devices. It says "ready" on stderr once they
 * are mapped, and prints its counts as JSON at the end.
 */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <getopt.h>
#include <limits.h>
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define USAGE \
	"usage: engine [--for SECONDS] [--steps COUNT] [--wait sleep|spin|none] [--stall MS]\n" \
	"              [--close] (NODE SIGNATURE)...\n" \
	"  --stall  sleeps in the driver, where it cannot be frozen, before the first step\n" \
	"  --close  keeps only the mappings, and no descriptor"

#define USE_SECONDS 0.005
#define WAIT_SECONDS 0.2
#define MAX_DIES 16
/* Each die's engine writes a word of its own from here on, so a stray write leaves a trace. */
#define OWN_WORDS (0x1000 / 4)

struct die {
	int fd;
	volatile uint32_t *words;
	size_t count;
	uint32_t signature;
};

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

static struct die map_die(const char *node, const char *signature)
{
	struct die die = { .fd = open(node, O_RDWR), .signature = strtoul(signature, NULL, 0) };
	off_t size = die.fd < 0 ? -1 : lseek(die.fd, 0, SEEK_END);

	if (size < 0)
		err(1, "%s", node);
	die.words = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, die.fd, 0);
	if (die.words == MAP_FAILED)
		err(1, "mmap %s", node);
	die.count = size / 4;
	return die;
}

static int wrong_reads_of(const struct die *die)
{
	static uint32_t serial;
	volatile uint32_t *own = &die->words[OWN_WORDS + (die->signature & 0xff)];
	uint32_t value = ++serial | 1u << 31;

	*own = value;
	return (die->words[0] != die->signature) + (die->words[die->count - 1] != die->signature) +
	       (*own != value);
}

/* By the wall clock, because a device works on while its engine is frozen. */
static void wait_for_device(const char *how)
{
	double done = now() + WAIT_SECONDS;
	struct timespec until = { done, (done - (time_t)done) * 1e9 };

	if (!strcmp(how, "none"))
		return;
	while (now() < done)
		if (!strcmp(how, "sleep"))
			clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL);
}

int main(int argc, char **argv)
{
	static const struct option options[] = {
		{ "for", required_argument, NULL, 'f' },  { "steps", required_argument, NULL, 'n' },
		{ "wait", required_argument, NULL, 'w' }, { "stall", required_argument, NULL, 's' },
		{ "close", no_argument, NULL, 'c' },	  { 0 },
	};
	long steps = 0, max_steps = LONG_MAX, wrong_reads = 0;
	const char *wait = "sleep", *stall = NULL;
	double duration = INFINITY, start;
	struct die dies[MAX_DIES];
	bool close_nodes = false;
	int option, count = 0;

	while ((option = getopt_long(argc, argv, "", options, NULL)) != -1) {
		switch (option) {
		case 'f': duration = atof(optarg); break;
		case 'n': max_steps = atol(optarg); break;
		case 'w': wait = optarg; break;
		case 's': stall = optarg; break;
		case 'c': close_nodes = true; break;
		default: errx(2, USAGE);
		}
	}
	if (optind == argc || (argc - optind) % 2 || argc - optind > 2 * MAX_DIES ||
	    (strcmp(wait, "sleep") && strcmp(wait, "spin") && strcmp(wait, "none")))
		errx(2, USAGE);

	for (int at = optind; at < argc; at += 2)
		dies[count++] = map_die(argv[at], argv[at + 1]);
	for (int i = stall ? 1 : 0; close_nodes && i < count; i++)
		close(dies[i].fd);
	fputs("ready\n", stderr);
	if (stall && write(dies[0].fd, stall, strlen(stall)) < 0)
		err(1, "stall");
	if (stall && close_nodes)
		close(dies[0].fd);

	for (start = now(); steps < max_steps && now() - start < duration; steps++) {
		double used = now() + USE_SECONDS;

		do {
			for (int i = 0; i < count; i++)
				wrong_reads += wrong_reads_of(&dies[i]);
		} while (now() < used);
		wait_for_device(wait);
	}
	printf("{\"steps\": %ld, \"wrong_reads\": %ld, \"seconds\": %.3f}\n", steps, wrong_reads,
	       now() - start);
	return 0;
}
