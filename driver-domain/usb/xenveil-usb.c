// SPDX-License-Identifier: MIT
/*
 * Carries USB/IP between the kernels of a USB domain and of its client, over a
 * vchan. The two domains share only that ring, and need no network.
 *
 *   xenveil-usb export TOKEN PORT CLIENT   serves one device in the USB domain
 *   xenveil-usb import ROOT                takes each device that dom0 sends
 *
 * dom0 orders a link with the key xenveil/usb/TOKEN in both domains, and ends
 * it by removing those. dom0-tools/xenveil/xen/usb.py has the other keys.
 */

#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <linux/usb/ch9.h>
#include <sys/socket.h>

#include <libxenvchan.h>
#include <xenstore.h>

#define ORDERS		"xenveil/usb"
#define REPORTS		"data/xenveil/usb"
/* libxenvchan cuts its paths at 63 bytes, which leaves 29 for this one. */
#define RING		REPORTS "/%s/r"
#define DEVICES		"/sys/bus/usb/devices"
#define VHCI_ATTACH	"/sys/devices/platform/vhci_hcd.0/attach"
#define RING_SIZE	(128 << 10)

/* The USB domain sends this first. */
struct greeting {
	uint32_t device_id;
	uint32_t speed;
};

struct buffer {
	size_t start, end;
	char bytes[RING_SIZE / 2];
};

static struct xs_handle *xs;
static struct libxenvchan *ring;
static const char *token;
/* The link lasts for as long as these keys do. */
static const char *lifelines[2];

/* Each process has one link and ends with it, so nothing needs to be freed. */
static __attribute__((format(printf, 1, 2))) char *text(const char *format, ...)
{
	va_list args;
	char *result;

	va_start(args, format);
	if (vasprintf(&result, format, args) < 0)
		abort();
	va_end(args);

	return result;
}

static void write_key(const char *path, const char *value)
{
	xs_write(xs, XBT_NULL, path, value, strlen(value));
}

static void report(const char *state)
{
	write_key(text(REPORTS "/%s/state", token), state);
}

/* In the USB domain a script reports the end, once it has the device back. */
static bool reports_its_end;

static _Noreturn void end(const char *failed_step)
{
	char *reason = failed_step ? text("%s: %m", failed_step) : "";

	libxenvchan_close(ring);
	if (reports_its_end)
		report(text("ended %s", reason));
	else
		puts(reason);
	exit(!!failed_step);
}

static void watch_lifeline(int index, const char *path)
{
	lifelines[index] = path;
	if (!xs_watch(xs, path, "link"))
		end("cannot watch xenstore");
}

static void check_lifelines(void)
{
	char **event;

	while ((event = xs_check_watch(xs)))
		free(event);

	for (int i = 0; i < 2 && lifelines[i]; i++) {
		void *value = xs_read(xs, XBT_NULL, lifelines[i], NULL);

		if (!value)
			end(NULL);
		free(value);
	}
}

static void wait_for(int socket, short events, int timeout)
{
	struct pollfd sources[] = {
		{ .fd = xs_fileno(xs), .events = POLLIN },
		{ .fd = libxenvchan_fd_for_select(ring), .events = POLLIN },
		{ .fd = socket, .events = events },
	};

	if (poll(sources, 3, timeout) < 0 && errno != EINTR)
		end("cannot wait");
	if (sources[0].revents)
		check_lifelines();
	if (sources[1].revents)
		libxenvchan_wait(ring);
	if (sources[2].revents & (POLLHUP | POLLERR))
		end(NULL);
}

/* Returns the count of a call to the ring, or ends if the peer has closed it. */
static size_t of_ring(int count)
{
	if (count < 0)
		end(NULL);

	return count;
}

static size_t of_socket(ssize_t count)
{
	if (!count || (count < 0 && errno != EAGAIN))
		end(NULL);

	return count < 0 ? 0 : count;
}

static size_t held(const struct buffer *buffer)
{
	return buffer->end - buffer->start;
}

/* Neither direction may wait for the other, as both kernels can be sending. */
static _Noreturn void pump(int socket)
{
	static struct buffer in, out;

	report("attached");
	for (;;) {
		size_t got, moved = 0;

		if (!held(&in)) {
			in.start = 0;
			in.end = of_ring(libxenvchan_read(ring, in.bytes, sizeof(in.bytes)));
		}
		if (held(&in)) {
			got = of_socket(send(socket, in.bytes + in.start, held(&in),
					     MSG_DONTWAIT | MSG_NOSIGNAL));
			in.start += got;
			moved += got;
		}
		if (!held(&out)) {
			out.start = 0;
			out.end = of_socket(recv(socket, out.bytes, sizeof(out.bytes),
						 MSG_DONTWAIT));
		}
		if (held(&out)) {
			got = of_ring(libxenvchan_write(ring, out.bytes + out.start, held(&out)));
			out.start += got;
			moved += got;
		}
		wait_for(socket, (held(&in) ? POLLOUT : 0) | (held(&out) ? 0 : POLLIN),
			 moved ? 0 : -1);
	}
}

static bool write_file(const char *path, const char *value)
{
	int fd = open(path, O_WRONLY);

	return fd >= 0 && write(fd, value, strlen(value)) > 0;
}

static unsigned int fact_of(const char *port, const char *name)
{
	FILE *file = fopen(text(DEVICES "/%s/%s", port, name), "r");
	char value[32];

	if (!file || !fgets(value, sizeof(value), file))
		end("it has been unplugged");

	return atoi(value);
}

static uint32_t speed_of(unsigned int mbit)
{
	return mbit > 480 ? USB_SPEED_SUPER : mbit == 480 ? USB_SPEED_HIGH :
	       mbit == 12 ? USB_SPEED_FULL : USB_SPEED_LOW;
}

static void begin(const char *name, int sockets[2])
{
	token = name;
	xs = xs_open(0);
	if (!xs)
		exit(1);
	watch_lifeline(0, text(ORDERS "/%s", token));
	if (socketpair(AF_UNIX, SOCK_STREAM, 0, sockets))
		end("cannot make a socket");
}

static _Noreturn void export_device(const char *name, const char *port, int client)
{
	char *path = text("/local/domain/%d/" RING, client, name);
	struct greeting greeting;
	int sockets[2];

	begin(name, sockets);
	greeting.device_id = fact_of(port, "busnum") << 16 | fact_of(port, "devnum");
	greeting.speed = speed_of(fact_of(port, "speed"));

	/* Xen cannot free a destroyed client while its ring is mapped here. */
	watch_lifeline(1, text("%s/ring-ref", path));
	ring = libxenvchan_client_init(NULL, client, path);
	if (!ring)
		end("cannot map the client's ring");
	ring->blocking = false;
	if (!write_file(text(DEVICES "/%s/usbip_sockfd", port), text("%d", sockets[1])))
		end("usbip-host refuses it");
	close(sockets[1]);

	if (libxenvchan_send(ring, &greeting, sizeof(greeting)) != sizeof(greeting))
		end(NULL);
	pump(sockets[0]);
}

static _Noreturn void import_device(const char *name)
{
	struct greeting greeting;
	int sockets[2];
	char *server;

	reports_its_end = true;
	begin(name, sockets);
	server = xs_read(xs, XBT_NULL, lifelines[0], NULL);
	if (!server)
		end(NULL);

	ring = libxenvchan_server_init(NULL, atoi(server), text(RING, token), RING_SIZE, RING_SIZE);
	if (!ring)
		end("cannot share a ring");
	ring->blocking = false;
	report("waiting");
	while (!of_ring(libxenvchan_recv(ring, &greeting, sizeof(greeting))))
		wait_for(-1, 0, -1);

	for (int port = 0; !write_file(VHCI_ATTACH, text("%d %d %u %u", port, sockets[1],
							 greeting.device_id, greeting.speed)); port++)
		if (errno != EBUSY)
			end("vhci-hcd has no port for it");
	close(sockets[1]);
	pump(sockets[0]);
}

/* A link that has a report is not new, so no order is carried out twice. */
static void start_if_new(const char *name)
{
	char *path = text(REPORTS "/%s/state", name);
	void *state = xs_read(xs, XBT_NULL, path, NULL);

	if (!state) {
		write_key(path, "starting");
		if (!fork())
			import_device(name);
	}
	free(state);
	free(path);
}

static int import_devices(const char *root)
{
	/* The initrd that this was started from is about to be emptied. */
	if (chroot(root) || daemon(0, 0))
		return 1;
	xs = xs_open(0);
	if (!xs || !xs_watch(xs, ORDERS, "orders"))
		return 1;
	signal(SIGCHLD, SIG_IGN);

	/* The watch also fires at once, and after a restore has emptied xenstore. */
	for (;;) {
		unsigned int count;
		char **names = xs_read_watch(xs, &count);

		if (!names)
			return 1;
		free(names);
		write_key("data/xenveil/takes-usb", "1");
		names = xs_directory(xs, XBT_NULL, ORDERS, &count);
		for (unsigned int i = 0; names && i < count; i++)
			start_if_new(names[i]);
		free(names);
	}
}

int main(int argc, char **argv)
{
	if (argc == 5 && !strcmp(argv[1], "export"))
		export_device(argv[2], argv[3], atoi(argv[4]));

	if (argc == 3 && !strcmp(argv[1], "import"))
		return import_devices(argv[2]);

	fputs("usage: xenveil-usb export TOKEN PORT CLIENT | import ROOT\n", stderr);

	return 2;
}
