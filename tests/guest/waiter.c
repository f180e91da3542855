/*
 * Waits once, in one of the usual ways, as a shared job. It prints "waiting", then "woke" and how
 * many milliseconds after its time-out that was, and then stays.
 *
 *   waiter CARD SOURCE WAY MS    makes the source, and runs the job with that as its input.
 *                                SIGUSR1 has the source ring. MS is -1 for no time-out.
 */
#define _GNU_SOURCE
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/file.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/timerfd.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

#define IS(name, text) (!strcmp(name, text))

static const char *way;
static int milliseconds;
static double deadline, woke;

static double now(clockid_t clock)
{
	struct timespec time;

	clock_gettime(clock, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

static struct timespec spec(double time)
{
	return (struct timespec){ time, (time - (time_t)time) * 1e9 };
}

static int must(int result, const char *what)
{
	if (result < 0)
		err(1, "%s", what);
	return result;
}

/* A freeze interrupts epoll_wait, so this goes on with what is left, as event loops do. */
static int by_epoll(int fd, bool ignores_another)
{
	struct epoll_event event = { EPOLLIN }, ignored = { EPOLLIN | EPOLLET };
	int epoll = epoll_create1(0), count;

	if (ignores_another) {
		epoll_ctl(epoll, EPOLL_CTL_ADD, eventfd(1, 0), &ignored);
		epoll_wait(epoll, &ignored, 1, 0);
	}
	must(epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &event), "epoll_ctl");
	do {
		int left = (deadline - now(CLOCK_MONOTONIC)) * 1e3 + 1;

		count = epoll_wait(epoll, &event, 1, milliseconds < 0 ? -1 : left < 0 ? 0 : left);
	} while (count < 0 && errno == EINTR);
	return count;
}

static void on_signal(int number) {}

static void *wait_once(void *unused)
{
	bool is_timed = milliseconds >= 0;
	struct timespec length = spec(milliseconds / 1e3), end = spec(deadline);
	struct timeval short_length = { length.tv_sec, length.tv_nsec / 1000 };
	struct pollfd input = { 0, POLLIN };
	sigset_t awaited;
	uint64_t word = 0;
	fd_set set;

	FD_ZERO(&set);
	FD_SET(0, &set);
	sigemptyset(&awaited);
	sigaddset(&awaited, SIGUSR2);
	if (IS(way, "read")) {
		must(read(0, &word, 8), way);
	} else if (IS(way, "accept")) {
		must(accept(0, NULL, NULL), way);
	} else if (IS(way, "poll")) {
		must(poll(&input, 1, milliseconds), way);
	} else if (IS(way, "ppoll")) {
		must(ppoll(&input, 1, is_timed ? &length : NULL, NULL), way);
	} else if (IS(way, "select")) {
		must(syscall(SYS_select, 1, &set, NULL, NULL, is_timed ? &short_length : NULL), way);
	} else if (IS(way, "pselect")) {
		must(pselect(1, &set, NULL, NULL, is_timed ? &length : NULL, NULL), way);
	} else if (IS(way, "epoll") || IS(way, "ignoring")) {
		must(by_epoll(0, IS(way, "ignoring")), way);
	} else if (IS(way, "nanosleep")) {
		must(nanosleep(&length, NULL), way);
	} else if (IS(way, "until")) {
		clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &end, NULL);
	} else if (IS(way, "timerfd")) {
		int timer = timerfd_create(CLOCK_MONOTONIC, 0);

		timerfd_settime(timer, 0, &(struct itimerspec){ .it_value = length }, NULL);
		must(read(timer, &word, 8), way);
	} else if (IS(way, "futex")) {
		syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, 0, &length);
	} else if (IS(way, "condition")) {
		end = spec(now(CLOCK_REALTIME) + milliseconds / 1e3);
		pthread_cond_timedwait(&(pthread_cond_t)PTHREAD_COND_INITIALIZER,
				       &(pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER, &end);
	} else if (IS(way, "pause") || IS(way, "alarm")) {
		signal(is_timed ? SIGALRM : SIGUSR2, on_signal);
		alarm(is_timed ? (milliseconds + 999) / 1000 : 0);
		pause();
	} else if (IS(way, "signalfd")) {
		sigprocmask(SIG_BLOCK, &awaited, NULL);
		must(by_epoll(signalfd(-1, &awaited, 0), false), way);
	} else if (IS(way, "flock")) {
		must(flock(0, LOCK_EX), way);
	} else {
		errx(2, "no way is called %s", way);
	}
	woke = now(CLOCK_MONOTONIC);
	return NULL;
}

static void be_the_job(void)
{
	bool has_signal = IS(way, "pause") || IS(way, "alarm") || IS(way, "signalfd");
	bool leaves_input = strstr(way, "poll") || strstr(way, "select");
	pthread_t thread;
	double late;

	deadline = now(CLOCK_MONOTONIC) + milliseconds / 1e3;
	dprintf(1, "waiting\n");
	if (has_signal)
		wait_once(NULL);
	else if (pthread_create(&thread, NULL, wait_once, NULL) || pthread_join(thread, NULL))
		errx(1, "no thread");
	late = milliseconds < 0 ? 0 : woke - deadline;
	if (late < 0)
		errx(1, "it woke early");
	if (milliseconds < 0 && leaves_input && poll(&(struct pollfd){ 0, POLLIN }, 1, 0) != 1)
		errx(1, "its input has been taken");
	dprintf(1, "woke %.1f\n", late * 1e3);
	for (;;)
		pause();
}

/* The job's end comes first. */
static void make_source(const char *source, int ends[2], struct sockaddr_un *address)
{
	if (IS(source, "pipe") || IS(source, "signal")) {
		must(pipe2(ends, O_CLOEXEC), source);
	} else if (IS(source, "socket")) {
		must(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends), source);
	} else if (IS(source, "listener")) {
		for (int end = 0; end < 2; end++)
			ends[end] = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
		must(bind(ends[0], address, sizeof(*address)) ?: listen(ends[0], 1), source);
	} else if (IS(source, "terminal")) {
		ends[1] = must(posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC), source);
		unlockpt(ends[1]);
		ends[0] = must(open(ptsname(ends[1]), O_RDWR | O_NOCTTY | O_CLOEXEC), source);
	} else if (IS(source, "lock")) {
		for (int end = 0; end < 2; end++)
			ends[end] = must(open("/tmp/lock", O_CREAT | O_CLOEXEC, 0600), source);
		flock(ends[1], LOCK_EX);
	} else {
		errx(2, "no source is called %s", source);
	}
}

int main(int count, char **args)
{
	struct sockaddr_un address = { AF_UNIX };
	int ends[2], number;
	sigset_t ring;
	pid_t run;

	if (count != 5)
		errx(2, "usage: waiter CARD SOURCE WAY MS");
	way = args[3];
	milliseconds = atoi(args[4]);
	if (IS(args[1], "job"))
		be_the_job();
	snprintf(address.sun_path, sizeof(address.sun_path), "/tmp/waiter-%d", getpid());
	make_source(args[2], ends, &address);
	if (!(run = fork())) {
		dup2(ends[0], 0);
		execlp("barswap", "barswap", "run", "--card", args[1], "--share", "--raw", "--",
		       args[0], "job", args[2], way, args[4], NULL);
		err(1, "barswap");
	}
	close(ends[0]);
	sigemptyset(&ring);
	sigaddset(&ring, SIGUSR1);
	sigprocmask(SIG_BLOCK, &ring, NULL);
	sigwait(&ring, &number);
	if (IS(args[2], "signal"))
		kill(run, SIGUSR2);
	else if (IS(args[2], "listener"))
		must(connect(ends[1], &address, sizeof(address)), "connect");
	else if (IS(args[2], "lock"))
		flock(ends[1], LOCK_UN);
	else
		must(write(ends[1], "\n", 1), "write");
	for (;;)
		pause();
}
