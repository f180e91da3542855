/*
 * A stand-in for an inference engine that knows nothing of barswap. Each step uses its dies'
 * windows for 5 ms, and waits for the devices for the rest of it. It says "ready" on stderr once
 * they are mapped, and prints its counts as JSON at the end, which SIGUSR1 brings on.
 */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <getopt.h>
#include <limits.h>
#include <math.h>
#include <poll.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define USAGE \
	"usage: engine [--for SECONDS] [--steps COUNT] [--step MS] [--wait sleep|spin|random|none]\n" \
	"              [--close] [--read] [NODE SIGNATURE]...\n" \
	"  --read   writes nothing, so that another engine can use the same dies\n" \
	"  --close  keeps only the mappings, and no descriptor"

#define USE_SECONDS 0.005
#define MAX_DIES 16
/* Each die's engine writes a word of its own from here on, so a stray write leaves a trace. */
#define OWN_WORDS (0x1000 / 4)

struct die {
	int fd;
	volatile uint32_t *words;
	size_t count;
	uint32_t signature;
};

static volatile sig_atomic_t is_stopped;
static bool only_reads;

static void stop(int number)
{
	is_stopped = true;
}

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

	if (!only_reads)
		*own = value;
	return (die->words[0] != die->signature) + (die->words[die->count - 1] != die->signature) +
	       (!only_reads && *own != value);
}

static int use(const struct die *dies, int count, double seconds)
{
	double used = now() + seconds;
	int wrong_reads = 0;

	do {
		for (int i = 0; i < count; i++)
			wrong_reads += wrong_reads_of(&dies[i]);
	} while (now() < used);
	return wrong_reads;
}

/* By the wall clock, because a device works on while its engine waits for a CPU. */
static void wait_for_device(const char *how, double seconds)
{
	double done = now() + seconds;
	struct timespec until = { done, (done - (time_t)done) * 1e9 };

	if (!strcmp(how, "random")) {
		int time = lrand48() % (int)(seconds * 1e6);

		switch (lrand48() % 4) {
		case 0: usleep(time); break;
		case 1: poll(NULL, 0, time / 1000); break;
		case 2: select(0, NULL, NULL, NULL, &(struct timeval){ 0, time }); break;
		}
	} else if (strcmp(how, "none")) {
		while (now() < done)
			if (!strcmp(how, "sleep"))
				clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL);
	}
}

int main(int argc, char **argv)
{
	static const struct option options[] = {
		{ "for", required_argument, NULL, 'f' },  { "steps", required_argument, NULL, 'n' },
		{ "wait", required_argument, NULL, 'w' }, { "step", required_argument, NULL, 't' },
		{ "close", no_argument, NULL, 'c' },	  { "read", no_argument, NULL, 'r' },
		{ 0 },
	};
	long steps = 0, max_steps = LONG_MAX, wrong_reads = 0;
	const char *wait = "sleep";
	double duration = INFINITY, step = 0.205, start;
	struct die dies[MAX_DIES];
	bool close_nodes = false;
	int option, count = 0;

	while ((option = getopt_long(argc, argv, "", options, NULL)) != -1) {
		switch (option) {
		case 'f': duration = atof(optarg); break;
		case 'n': max_steps = atol(optarg); break;
		case 'w': wait = optarg; break;
		case 'c': close_nodes = true; break;
		case 'r': only_reads = true; break;
		case 't': step = atof(optarg) / 1e3; break;
		default: errx(2, USAGE);
		}
	}
	if (optind == argc || (argc - optind) % 2 || argc - optind > 2 * MAX_DIES ||
	    (strcmp(wait, "sleep") && strcmp(wait, "spin") && strcmp(wait, "random") &&
	     strcmp(wait, "none")))
		errx(2, USAGE);

	for (int at = optind; at < argc; at += 2)
		dies[count++] = map_die(argv[at], argv[at + 1]);
	for (int i = 0; close_nodes && i < count; i++)
		close(dies[i].fd);
	signal(SIGUSR1, stop);
	fputs("ready\n", stderr);

	srand48(dies[0].signature);
	for (start = now(); !is_stopped && steps < max_steps && now() - start < duration; steps++) {
		wrong_reads += use(dies, count, USE_SECONDS);
		wait_for_device(wait, step - USE_SECONDS);
	}
	printf("{\"steps\": %ld, \"wrong_reads\": %ld, \"seconds\": %.3f}\n", steps, wrong_reads,
	       now() - start);
	return 0;
}
