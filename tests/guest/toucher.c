/*
 * Uses many dies from one process, through their driver. It knows nothing of paging.
 *
 *   toucher hammer SECONDS NODE...   four threads write and read back; it prints its counts as JSON
 *   toucher corners NODE NODE NODE   prints "ok" or "FAILED" for each odd way to use three rival dies
 *   toucher rogue NODE NODE          the same, with a driver that replaces vm_ops
 *   toucher read NODE...             prints each die's first word, or SIGBUS
 */
#define _GNU_SOURCE
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/io_uring.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "habits.h"

#define PAGE 4096
#define MAX_DIES 16
#define THREADS 4
/* As in engine.c: each die's own word is at another offset, so a stray write leaves a trace. */
#define OWN_WORDS 0x1000
#define SCRATCH (1 << 20)
#define COPY_BYTES 100003
#define FORKS 20
/* A busy host slows every swap, so each thread gets this long to make its rounds. */
#define LEAST_ROUNDS 8
#define PATIENCE_SECONDS 60

typedef volatile uint32_t word;

struct die {
	int fd;
	char *memory;
	uint32_t signature;
};

static struct die dies[MAX_DIES];
static int die_count;
static long checks, wrong;
static volatile long rounds[THREADS];
static volatile bool is_time_up, is_over;
static sigjmp_buf escape;

static char *map(void *place, int fd, size_t size)
{
	char *memory = mmap(place, size, PROT_READ | PROT_WRITE, MAP_SHARED | (place ? MAP_FIXED : 0), fd, 0);

	if (memory == MAP_FAILED)
		err(1, "mmap");
	return memory;
}

/* With no size, the whole BAR. */
static struct die open_die(const char *node, size_t size)
{
	struct die die = { .fd = open(node, O_RDWR) };

	if (die.fd < 0)
		err(1, "%s", node);
	die.memory = map(NULL, die.fd, size ?: (size_t)lseek(die.fd, 0, SEEK_END));
	die.signature = *(word *)die.memory;
	return die;
}

static void expect(uint32_t found, uint32_t wanted)
{
	__sync_fetch_and_add(&checks, 1);
	if (found != wanted)
		__sync_fetch_and_add(&wrong, 1);
}

static bool answers(const struct die *die)
{
	return *(word *)die->memory == die->signature;
}

/* Thread 0 stays on each die for a while, as a program that polls would. The others hop. */
static void *hop(void *argument)
{
	long thread = (long)argument;
	uint32_t last[MAX_DIES] = {};
	unsigned int seed = thread + getpid();

	while (!is_over) {
		int index = rand_r(&seed) % die_count;
		const struct die *die = &dies[index];
		size_t offset = thread ? SCRATCH * (size_t)thread : OWN_WORDS + 4 * (die->signature & 0xff);
		word *own = (word *)(die->memory + offset);

		for (int repeat = thread ? 1 : 2000; repeat && !is_over; repeat--) {
			if (last[index])
				expect(*own, last[index]);
			*own = last[index] = die->signature << 24 | 1 << 23 | (rand_r(&seed) & 0x7fffff);
		}
		expect(*(word *)die->memory, die->signature);
		rounds[thread]++;
	}
	return NULL;
}

static void end_early(int signal)
{
	is_time_up = true;
}

static bool has_starved_thread(void)
{
	for (int thread = 0; thread < THREADS; thread++)
		if (rounds[thread] < LEAST_ROUNDS)
			return true;
	return false;
}

static void hammer(int seconds, char **nodes)
{
	pthread_t threads[THREADS];

	for (; *nodes && die_count < MAX_DIES; nodes++, die_count++)
		dies[die_count] = open_die(*nodes, die_count % 2 ? TESTGPU_WHOLE_BYTES : 0);
	signal(SIGUSR1, end_early);
	fputs("ready\n", stderr);
	for (long thread = 0; thread < THREADS; thread++)
		pthread_create(&threads[thread], NULL, hop, (void *)thread);
	for (time_t end = time(NULL) + seconds; !is_time_up && time(NULL) <= end;)
		usleep(200000);
	for (time_t end = time(NULL) + PATIENCE_SECONDS; has_starved_thread() && time(NULL) <= end;)
		usleep(200000);
	is_over = true;
	for (int thread = 0; thread < THREADS; thread++)
		pthread_join(threads[thread], NULL);
	printf("{\"checks\": %ld, \"wrong\": %ld, \"starved\": %d, \"signatures\": [", checks, wrong,
	       has_starved_thread());
	for (int i = 0; i < die_count; i++)
		printf("%s%u", i ? ", " : "", dies[i].signature);
	puts("]}");
}

static void report(const char *what, bool is_good)
{
	printf("%s %s\n", is_good ? "ok" : "FAILED", what);
	fflush(stdout);
}

static void leave(int signal)
{
	siglongjmp(escape, signal);
}

/* The signal that a statement raises, or 0. One that never ends gets SIGALRM. */
#define SIGNAL_OF(statement) ({				\
	int raised = sigsetjmp(escape, 1);		\
	if (!raised) {					\
		alarm(60);				\
		statement;				\
	}						\
	alarm(0);					\
	raised;						\
})

static void check_splits(const struct die *a, const struct die *b)
{
	char *memory = map(NULL, a->fd, 16 * PAGE);
	word *kept = (word *)(memory + 8 * PAGE);

	*kept = 0xc0ffee;
	if (munmap(memory + 4 * PAGE, PAGE) || mprotect((void *)kept, PAGE, PROT_READ))
		err(1, "split");
	report("a split mapping", answers(b) && *kept == 0xc0ffee && answers(b) && *(word *)memory == a->signature);
	report("a read-only part", answers(b) && SIGNAL_OF(*kept = 0) == SIGSEGV);
	munmap(memory, 16 * PAGE);
}

static void check_driver_calls(const struct die *a, const struct die *b)
{
	int faults = ioctl(b->fd, TESTGPU_COUNT_FAULTS);

	report("a swap that the driver never sees",
	       answers(b) && answers(a) && answers(b) && ioctl(b->fd, TESTGPU_COUNT_FAULTS) == faults);
	report("the driver's own revocation",
	       !ioctl(b->fd, TESTGPU_REVOKE) && answers(b) && ioctl(b->fd, TESTGPU_COUNT_FAULTS) == faults + 1);
	report("no physical address for the driver", answers(b) && ioctl(b->fd, TESTGPU_FOLLOW, b->memory) == 0);
	report("no DMA to a paged die", ioctl(b->fd, TESTGPU_MAP_FOR_DMA) == 0);
}

static void check_two_operands(const struct die *a, const struct die *b)
{
	static char pattern[COPY_BYTES];
	char *from = b->memory + SCRATCH, *to = a->memory + SCRATCH + 1;
	static char *source, *destination;
	static size_t count;

	for (size_t i = 0; i < sizeof(pattern); i++)
		pattern[i] = i * 11 % 251;
	memcpy(from, pattern, sizeof(pattern));
	source = from, destination = to, count = sizeof(pattern);
	report("rep movsb between rivals",
	       !SIGNAL_OF(asm volatile("rep movsb" : "+D"(destination), "+S"(source), "+c"(count) : : "memory")) &&
	       !memcmp(to, pattern, sizeof(pattern)));

	to[sizeof(pattern) - 6] ^= 1;
	source = from, destination = to, count = sizeof(pattern);
	report("repe cmpsb between rivals",
	       !SIGNAL_OF(asm volatile("repe cmpsb" : "+D"(destination), "+S"(source), "+c"(count) : : "memory", "cc")) &&
	       count == 5);

	memset(from + PAGE, 0, TESTGPU_BOUNCE_BYTES);
	report("the kernel's copy between rivals",
	       !ioctl(a->fd, TESTGPU_BOUNCE, from) && !memcmp(from + PAGE, pattern, TESTGPU_BOUNCE_BYTES));
	report("the kernel's copy from a bad address", answers(b) && ioctl(a->fd, TESTGPU_BOUNCE, PAGE) && errno == EFAULT);
}

static void check_straddling(const struct die *a, const struct die *b)
{
	char *both = mmap(NULL, 2 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	map(both, a->fd, PAGE);
	map(both + PAGE, b->fd, PAGE);
	report("a read that straddles two rivals", SIGNAL_OF((void)*(word *)(both + PAGE - 2)) == SIGBUS);
	munmap(both, 2 * PAGE);
}

static bool pipe_has(int fd, const struct die *die)
{
	uint32_t sent = 0;

	return read(fd, &sent, sizeof(sent)) == sizeof(sent) && sent == die->signature;
}

/* A kernel thread of io_uring's reads the die, while this one is stopped or uses a rival. */
static bool write_by_ring(int fd, const void *data, size_t size)
{
	struct io_uring_params parameters = {};
	int ring = syscall(SYS_io_uring_setup, 1, &parameters);
	char *queue = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, ring, IORING_OFF_SQ_RING);
	struct io_uring_sqe *entry = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, ring, IORING_OFF_SQES);

	if (queue == MAP_FAILED || entry == MAP_FAILED)
		return false;
	*entry = (struct io_uring_sqe){
		.opcode = IORING_OP_WRITE, .flags = IOSQE_ASYNC, .fd = fd, .off = -1, .addr = (uintptr_t)data, .len = size,
	};
	*(word *)(queue + parameters.sq_off.tail) = 1;
	return syscall(SYS_io_uring_enter, ring, 1, 0, 0, NULL, 0) == 1;
}

static void check_the_kernel_acting_for_us(const struct die *a, const struct die *b)
{
	int ends[2], status;
	pid_t child;

	if (pipe(ends))
		err(1, "pipe");
	report("a system call", answers(b) && write(ends[1], a->memory, 4) == 4 && pipe_has(ends[0], a));
	report("io_uring", answers(b) && write_by_ring(ends[1], a->memory, 4) && answers(b) && pipe_has(ends[0], a));

	child = fork();
	if (!child) {
		ptrace(PTRACE_TRACEME, 0, 0, 0);
		raise(SIGSTOP);
		_exit(!answers(a) || write(ends[1], a->memory, 4) != 4);
	}
	/* Its die is parked at each stop, the one on its way into write() too. */
	while (waitpid(child, &status, 0) == child && WIFSTOPPED(status) && answers(b))
		ptrace(PTRACE_SYSCALL, child, 0, 0);
	report("a traced system call", status == 0 && pipe_has(ends[0], a));
}

static void *poll_die(void *die)
{
	while (!is_over)
		expect(answers(die), true);
	return NULL;
}

/* Each copies or moves present pages, while a thread and a process keep evicting them. */
static void check_forks_and_moves(struct die *a, struct die *b, struct die *rival)
{
	char *spare = mmap(NULL, TESTGPU_WHOLE_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	pid_t poller = fork();
	pthread_t thread;
	int status;

	if (!poller) {
		while (answers(rival))
			;
		_exit(1);
	}
	pthread_create(&thread, NULL, poll_die, a);
	for (int round = 0; round < FORKS; round++) {
		char *old = b->memory, *brief;
		pid_t child;

		expect(answers(b), true);
		child = fork();
		if (!child)
			_exit(!answers(b) || usleep(500) || !answers(b));
		b->memory = mremap(old, TESTGPU_WHOLE_BYTES, TESTGPU_WHOLE_BYTES, MREMAP_MAYMOVE | MREMAP_FIXED, spare);
		spare = mmap(old, TESTGPU_WHOLE_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
		expect(answers(b), true);
		brief = map(NULL, rival->fd, 2 * PAGE);
		expect(*(word *)brief, rival->signature);
		munmap(brief, 2 * PAGE);
		waitpid(child, &status, 0);
		expect(status, 0);
	}
	is_over = true;
	pthread_join(thread, NULL);
	kill(poller, SIGKILL);
	waitpid(poller, &status, 0);
	report("fork and mremap", !wrong && status == SIGKILL);
}

static void corners(char **nodes)
{
	for (int i = 0; i < 3; i++)
		dies[i] = open_die(nodes[i], TESTGPU_WHOLE_BYTES);
	report("three dies", dies[0].signature != dies[1].signature && dies[1].signature != dies[2].signature);
	check_splits(&dies[0], &dies[1]);
	check_driver_calls(&dies[0], &dies[1]);
	check_two_operands(&dies[0], &dies[1]);
	check_straddling(&dies[0], &dies[1]);
	check_the_kernel_acting_for_us(&dies[0], &dies[1]);
	check_forks_and_moves(&dies[0], &dies[1], &dies[2]);
}

static void rogue(char **nodes)
{
	struct die a = open_die(nodes[0], TESTGPU_WHOLE_BYTES), b = open_die(nodes[1], TESTGPU_WHOLE_BYTES);

	report("a driver that replaces vm_ops",
	       answers(&a) && !ioctl(a.fd, TESTGPU_REPLACE_OPERATIONS, a.memory) && answers(&b) &&
	       (SIGNAL_OF(expect(answers(&a), true)) == SIGBUS || !wrong));
}

static void read_each(char **nodes)
{
	for (; *nodes; nodes++) {
		int fd = open(*nodes, O_RDWR);

		if (fd < 0)
			err(1, "%s", *nodes);
		if (SIGNAL_OF(printf("%#x\n", *(word *)map(NULL, fd, PAGE))))
			puts("SIGBUS");
	}
}

int main(int argc, char **argv)
{
	signal(SIGSEGV, leave);
	signal(SIGBUS, leave);
	signal(SIGALRM, leave);
	if (sigsetjmp(escape, 1))
		errx(1, "a signal came where none should");
	if (argc > 3 && !strcmp(argv[1], "hammer"))
		hammer(atoi(argv[2]), argv + 3);
	else if (argc == 5 && !strcmp(argv[1], "corners"))
		corners(argv + 2);
	else if (argc == 4 && !strcmp(argv[1], "rogue"))
		rogue(argv + 2);
	else if (argc > 2 && !strcmp(argv[1], "read"))
		read_each(argv + 2);
	else
		errx(2, "usage: toucher (hammer SECONDS | corners | rogue | read) NODE...");
	return 0;
}
