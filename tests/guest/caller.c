/*
 * Calls engines that serve, one after another in an order that the seed draws, and prints the mean
 * seconds that a call took. Each call asks for LEAST to MOST milliseconds of work.
 *
 * With "overlap", a second server is called a moment after each first, which is when that one is
 * likely to be on its way into the freezer.
 */
#include <arpa/inet.h>
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define MAX_SERVERS 16

static int least, most;

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

static void ask(int server)
{
	if (write(server, &(char){ least + lrand48() % (most - least + 1) }, 1) != 1)
		err(1, "write");
}

static void hear(int server)
{
	char wrong_reads;

	if (read(server, &wrong_reads, 1) != 1 || wrong_reads)
		errx(1, "a server has gone, or has read the wrong die");
}

int main(int count, char **args)
{
	int servers[MAX_SERVERS], ports = count - 6, calls, at = 0;
	double began;

	if (ports < 1 || ports > MAX_SERVERS)
		errx(2, "usage: caller in-turn|overlap SEED CALLS LEAST MOST PORT...");
	srand48(atol(args[2]));
	calls = atoi(args[3]), least = atoi(args[4]), most = atoi(args[5]);
	for (int i = 0; i < ports; i++) {
		struct sockaddr_in address = { AF_INET, htons(atoi(args[6 + i])),
					       { htonl(INADDR_LOOPBACK) } };

		servers[i] = socket(AF_INET, SOCK_STREAM, 0);
		if (connect(servers[i], (void *)&address, sizeof(address)))
			err(1, "port %s", args[6 + i]);
		ask(servers[i]);
		hear(servers[i]);
	}
	began = now();
	for (int call = 0; call < calls; call++) {
		int last = at;

		/* It draws as often with one server, so that the work is the same. */
		at = (at + 1 + lrand48() % (ports > 1 ? ports - 1 : 1)) % ports;
		ask(servers[at]);
		if (!strcmp(args[1], "overlap")) {
			usleep(lrand48() % 3000);
			ask(servers[last]);
			hear(servers[last]);
		}
		hear(servers[at]);
	}
	printf("%f\n", (now() - began) / calls);
}
