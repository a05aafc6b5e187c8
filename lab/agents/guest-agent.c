/* SPDX-License-Identifier: MIT */
/*
 * Runs the lab's commands in a guest, with the console as its standard input
 * and output. It takes lines "TOKEN BASE64-SCRIPT", and answers each with
 * "TOKEN STATUS BASE64-OUTPUT". It needs nothing of the guest but /bin/sh.
 * A line that comes while a script still runs ends that script: the lab has
 * given up waiting for it.
 */

#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <poll.h>
#include <resolv.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/klog.h>
#include <sys/mman.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <termios.h>
#include <unistd.h>

#define CHECK(ok) do { if ( !(ok) ) err(1, "%s", #ok); } while ( 0 )

#define SYSLOG_ACTION_CONSOLE_LEVEL 8
/* A multiple of three, so that the pieces of base64 can be joined. */
#define PIECE 3072

/* A signalfd for SIGCHLD. */
static int child_events;

/* Kernel messages would land inside answers. A panic still gets out. */
static void silence_kernel(void)
{
    klogctl(SYSLOG_ACTION_CONSOLE_LEVEL, NULL, 1);
}

static int wait_for(pid_t pid)
{
    struct pollfd events[] = {
        { child_events, POLLIN, 0 }, { STDIN_FILENO, POLLIN, 0 },
    };
    struct signalfd_siginfo event;
    int status;

    while ( !waitpid(pid, &status, WNOHANG) && poll(events, 2, -1) )
        if ( events[0].revents )
            CHECK(read(child_events, &event, sizeof(event)) > 0);
        else if ( events[1].revents )
        {
            /* It may be stuck in the kernel for good, so do not wait for it. */
            kill(-pid, SIGKILL);
            return 128 + SIGKILL;
        }

    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

static int run(char *script, int output)
{
    char *arguments[] = { "sh", "-c", script, NULL };
    posix_spawn_file_actions_t files;
    posix_spawnattr_t attributes;
    pid_t pid;

    /* The mask starts empty, so the script has no signal blocked. */
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setflags(&attributes,
                             POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK);
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_addopen(&files, 0, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_adddup2(&files, output, 1);
    posix_spawn_file_actions_adddup2(&files, output, 2);
    CHECK(!posix_spawn(&pid, "/bin/sh", &files, &attributes, arguments,
                       environ));
    posix_spawn_file_actions_destroy(&files);

    return wait_for(pid);
}

/* Only what is there now, since a background process may go on writing. */
static void print_encoded(int output)
{
    off_t size = lseek(output, 0, SEEK_END);

    for ( off_t at = 0; at < size; at += PIECE )
    {
        unsigned char plain[PIECE];
        char encoded[PIECE / 3 * 4 + 1];
        size_t wanted = size - at < PIECE ? size - at : PIECE;
        ssize_t got = pread(output, plain, wanted, at);

        CHECK(got >= 0 && b64_ntop(plain, got, encoded, sizeof(encoded)) >= 0);
        fputs(encoded, stdout);
    }
}

int main(void)
{
    struct termios raw;
    char *line = NULL;
    sigset_t children;
    size_t room;

    sigemptyset(&children);
    sigaddset(&children, SIGCHLD);
    sigprocmask(SIG_BLOCK, &children, NULL);
    CHECK((child_events = signalfd(-1, &children, SFD_CLOEXEC)) >= 0);

    silence_kernel();
    CHECK(!tcgetattr(STDIN_FILENO, &raw));
    cfmakeraw(&raw);
    CHECK(!tcsetattr(STDIN_FILENO, TCSANOW, &raw));
    puts("guest-ready");

    while ( !fflush(stdout) && getline(&line, &room, stdin) > 0 )
    {
        char *encoded = line, *token = strsep(&encoded, " ");
        unsigned char *script = calloc(room, 1);
        int output = memfd_create("output", MFD_CLOEXEC);

        CHECK(script && output >= 0);
        if ( encoded && b64_pton(encoded, script, room - 1) >= 0 )
        {
            int status = run((char *)script, output);

            /* An oops makes the console verbose again. */
            silence_kernel();
            printf("%s %d ", token, status);
            print_encoded(output);
            putchar('\n');
        }
        close(output);
        free(script);
    }

    return 0;
}
