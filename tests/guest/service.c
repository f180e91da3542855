/*
 * A stand-in for a server that systemd starts by its socket. It says that it is ready, and takes a
 * byte from each connection: it holds that many MiB more, and sends the byte back. After SIGTERM it
 * takes a second to stop, and like llama-server it exits with 1 if another comes meanwhile.
 */
#define _GNU_SOURCE
#include <err.h>
#include <signal.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define FIRST_SOCKET 3

static void stop(int number)
{
	static volatile sig_atomic_t is_stopping;

	if (is_stopping++)
		_exit(1);
	sleep(1);
	_exit(0);
}

static void say_ready(const char *path)
{
	struct sockaddr_un address = { AF_UNIX };

	strncpy(address.sun_path, path, sizeof(address.sun_path) - 1);
	if (path[0] == '@')
		address.sun_path[0] = 0;
	if (sendto(socket(AF_UNIX, SOCK_DGRAM, 0), "READY=1", 7, 0, (void *)&address,
		   offsetof(struct sockaddr_un, sun_path) + strlen(path)) < 0)
		err(2, "%s", path);
}

int main(void)
{
	if (atoi(getenv("LISTEN_PID") ?: "") != getpid())
		errx(2, "the sockets are meant for another process");
	sigaction(SIGTERM, &(struct sigaction){ .sa_handler = stop, .sa_flags = SA_NODEFER }, NULL);
	say_ready(getenv("NOTIFY_SOCKET") ?: "");
	for (;;) {
		int client = accept(FIRST_SOCKET, NULL, NULL);
		unsigned char byte;

		if (read(client, &byte, 1) != 1 ||
		    mmap(NULL, (size_t)byte << 20, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE,
			 -1, 0) == MAP_FAILED ||
		    write(client, &byte, 1) != 1)
			err(2, "cannot serve");
		close(client);
	}
}
