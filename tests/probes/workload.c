/* SPDX-License-Identifier: MIT */
/* Ordinary work for a kernel. */

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "workload.h"

static char sent[4096], received[sizeof(sent)];

static void expect(int condition, const char *what)
{
    if ( !condition )
        errx(1, "%s came back wrong", what);
}

static void syscall_loop(int rounds)
{
    while ( rounds-- )
        getppid();
}

static void ioctl_loop(int rounds)
{
    int fd = must(open("/dev/mover", O_RDONLY));

    while ( rounds-- )
        must(ioctl(fd, 0));
    close(fd);
}

static void fork_loop(int rounds)
{
    while ( rounds-- )
    {
        int status;

        if ( !must(fork()) )
            _exit(rounds & 0x7f);
        must(wait(&status));
        expect(WIFEXITED(status) && WEXITSTATUS(status) == (rounds & 0x7f),
               "a child");
    }
}

static void file_loop(int rounds)
{
    while ( rounds-- )
    {
        char name[] = "/tmp/loop.XXXXXX";
        int fd = must(mkstemp(name));

        memcpy(sent, &rounds, sizeof(rounds));
        must(write(fd, sent, sizeof(sent)));
        must(pread(fd, received, sizeof(received), 0));
        expect(!memcmp(sent, received, sizeof(sent)), "a file");
        close(fd);
        must(unlink(name));
    }
}

static void socket_loop(int rounds)
{
    struct sockaddr_in address = {
        .sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK),
    };
    struct sockaddr *any = (struct sockaddr *)&address;
    socklen_t size = sizeof(address);
    int listener = must(socket(AF_INET, SOCK_STREAM, 0));
    int client = must(socket(AF_INET, SOCK_STREAM, 0)), server, on = 1;

    must(bind(listener, any, size));
    must(listen(listener, 1));
    must(getsockname(listener, any, &size));
    must(connect(client, any, size));
    must(setsockopt(client, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)));
    server = must(accept(listener, NULL, NULL));

    while ( rounds-- )
    {
        memcpy(sent, &rounds, sizeof(rounds));
        must(write(client, sent, sizeof(sent)));
        must(recv(server, received, sizeof(received), MSG_WAITALL));
        expect(!memcmp(sent, received, sizeof(sent)), "a packet");
    }

    close(client);
    close(server);
    close(listener);
}

static void module_loop(int rounds)
{
    while ( rounds-- )
    {
        int fd = must(open("/dummy.ko", O_RDONLY));

        must(syscall(SYS_finit_module, fd, "numdummies=0", 0));
        must(syscall(SYS_delete_module, "dummy", 0));
        close(fd);
    }
}

/* A page fault returns by IRET, whereas a system call returns by SYSRET. */
static void fault_loop(int rounds)
{
    static volatile char page[4096] __attribute__((aligned(4096)));

    while ( rounds-- )
    {
        expect(!page[0]++ && page[0] == 1, "a page");
        must(madvise((void *)page, sizeof(page), MADV_DONTNEED));
    }
}

void run_loop(const char *name, int rounds)
{
    if ( !strcmp(name, "syscall") )
        syscall_loop(rounds);
    else if ( !strcmp(name, "ioctl") )
        ioctl_loop(rounds);
    else if ( !strcmp(name, "fork") )
        fork_loop(rounds);
    else if ( !strcmp(name, "file") )
        file_loop(rounds);
    else if ( !strcmp(name, "socket") )
        socket_loop(rounds);
    else if ( !strcmp(name, "module") )
        module_loop(rounds);
    else if ( !strcmp(name, "fault") )
        fault_loop(rounds);
    else
        errx(2, "unknown loop %s", name);
}
