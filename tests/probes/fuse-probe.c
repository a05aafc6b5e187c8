/* SPDX-License-Identifier: MIT */
/* fuse-probe FILE: mounts, over FILE, a FUSE file system that is one file in memory, and serves it. */

#include <fcntl.h>
#include <errno.h>
#include <linux/fuse.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include "workload.h"

#define MAX_WRITE (128 << 10)

static char contents[32 << 20];
static size_t size;

static struct {
    struct fuse_in_header header;
    union {
        struct fuse_read_in read;
        struct fuse_write_in write;
    };
    char data[MAX_WRITE + 4096];
} request;

static void reply(int device, int error, const void *body, size_t length)
{
    struct fuse_out_header header = { sizeof(header) + length, -error, request.header.unique };
    struct iovec parts[] = { { &header, sizeof(header) }, { (void *)body, length } };

    must(writev(device, parts, 2));
}

#define REPLY(type, ...) reply(device, 0, &(struct type){ __VA_ARGS__ }, sizeof(struct type))

static void serve(int device)
{
    size_t offset = request.read.offset, length = request.read.size;

    switch ( request.header.opcode )
    {
    case FUSE_INIT:
        REPLY(fuse_init_out, .major = 7, .minor = 31, .flags = FUSE_BIG_WRITES, .max_write = MAX_WRITE);
        break;

    case FUSE_SETATTR:
        size = 0;
        /* fall through */
    case FUSE_GETATTR:
        REPLY(fuse_attr_out, .attr = { .ino = 1, .size = size, .mode = S_IFREG | 0600, .nlink = 1 });
        break;

    case FUSE_OPEN:
        REPLY(fuse_open_out, .fh = 0);
        break;

    case FUSE_READ:
        offset = offset < size ? offset : size;
        reply(device, 0, contents + offset, length < size - offset ? length : size - offset);
        break;

    case FUSE_WRITE:
        if ( offset + length > sizeof(contents) )
            return reply(device, ENOSPC, NULL, 0);
        memcpy(contents + offset, request.data, length);
        size = offset + length > size ? offset + length : size;
        REPLY(fuse_write_out, .size = length);
        break;

    case FUSE_FORGET:
    case FUSE_INTERRUPT:
        break;

    default:
        reply(device, ENOSYS, NULL, 0);
    }
}

int main(int argc, char **argv)
{
    int device = must(open("/dev/fuse", O_RDWR));
    char options[80];

    if ( argc != 2 )
        errx(2, "usage: fuse-probe FILE");

    snprintf(options, sizeof(options), "fd=%d,rootmode=100000,user_id=0,group_id=0", device);
    must(mount("probe", argv[1], "fuse", 0, options));
    must(daemon(0, 0));

    /* The read fails once the file system is unmounted. */
    while ( read(device, &request, sizeof(request)) > 0 )
        serve(device);

    return 0;
}
