/* SPDX-License-Identifier: MIT */
/*
 * Runs the lab's commands in dom0. It is not a script because starting a
 * process is what an emulated PV domain is slowest at.
 *
 * Each line on the serial port, its standard input, is a bell. For all but
 * "stop" the mailbox holds a line "TOKEN SIZE" and then a request. The answer
 * is the request's output, followed by a line "TOKEN STATUS".
 *
 *   run     The request is a script for sh.
 *   shell   The same, with the serial port as its terminal.
 *   ask     The request has the arguments of ask_guest(), between tabs.
 *   stop    Ends the request that is running.
 *
 * "lab-agent DOMID WORD" waits for a line of a guest's console from a script.
 */

#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <linux/fs.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/pidfd.h>
#include <sys/wait.h>
#include <termios.h>
#include <unistd.h>
#include <xenstore.h>

#define CHECK(ok) do { if ( !(ok) ) err(1, "%s", #ok); } while ( 0 )

static struct xs_handle *store;
/* What commands print comes through this, so that they see no terminal. */
static int output[2];
static struct termios raw;
static char token[32];
static pid_t running;

static char *read_key(unsigned int domid, const char *key)
{
    char path[64];

    snprintf(path, sizeof(path), "/local/domain/%u%s", domid, key);

    return xs_read(store, XBT_NULL, path, NULL);
}

/*
 * Types @line on a guest's console, and prints the next line that has @word.
 * Returns 1 if the guest goes away first.
 */
static int ask_guest(unsigned int domid, const char *word, const char *line)
{
    char *tty, *answer = NULL;
    size_t room;
    FILE *console;

    while ( !(tty = read_key(domid, "/console/tty")) ||
            !(console = fdopen(open(tty, O_RDWR | O_NOCTTY), "r")) )
    {
        if ( !read_key(domid, "") )
            return 1;
        usleep(20000);
    }

    if ( *line )
        dprintf(fileno(console), "%s\n", line);
    while ( getline(&answer, &room, console) > 0 )
        if ( strstr(answer, word) && strchr(answer, '\n') )
            return dprintf(STDOUT_FILENO, "%s", answer) < 0;

    return 1;
}

static char *read_request(void)
{
    FILE *mailbox = fopen("/dev/lab-mailbox", "re");
    char *request;
    size_t size;

    /* The lab writes to the disk behind dom0's back. */
    CHECK(mailbox && !ioctl(fileno(mailbox), BLKFLSBUF));
    posix_fadvise(fileno(mailbox), 0, 0, POSIX_FADV_RANDOM);
    CHECK(fscanf(mailbox, "%31s %zu%*c", token, &size) == 2);
    CHECK(request = calloc(size + 1, 1));
    CHECK(fread(request, 1, size, mailbox) == size);
    fclose(mailbox);

    return request;
}

static pid_t spawn_script(char *script, bool interactive)
{
    char *arguments[] = { "sh", "-c", script, NULL };
    posix_spawn_file_actions_t files;
    posix_spawnattr_t attributes;
    pid_t pid;

    posix_spawn_file_actions_init(&files);
    posix_spawnattr_init(&attributes);
    if ( !interactive )
    {
        /* A session of its own lets "stop" end all that it has started. */
        posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);
        posix_spawn_file_actions_addopen(&files, 0, "/dev/null", O_RDONLY, 0);
        posix_spawn_file_actions_adddup2(&files, output[1], 1);
        posix_spawn_file_actions_adddup2(&files, output[1], 2);
    }
    CHECK(!posix_spawn(&pid, "/bin/sh", &files, &attributes, arguments,
                       environ));
    posix_spawn_file_actions_destroy(&files);

    return pid;
}

static pid_t fork_question(char *request)
{
    pid_t pid = fork();

    CHECK(pid >= 0);
    if ( !pid )
    {
        unsigned int domid = atoi(strsep(&request, "\t"));
        const char *word = strsep(&request, "\t");

        setsid();
        dup2(output[1], STDOUT_FILENO);
        /* If "stop" ends it halfway, a shared connection would be spoilt. */
        CHECK(store = xs_open(0));
        _exit(ask_guest(domid, word, request));
    }

    return pid;
}

/* Passes on what is in the pipe now. A background process may write more. */
static void relay_output(void)
{
    static char buffer[1 << 16];
    ssize_t size = read(output[0], buffer, sizeof(buffer));

    if ( size > 0 )
        fwrite(buffer, 1, size, stdout);
}

static void finish(void)
{
    int status;

    CHECK(waitpid(running, &status, 0) == running);
    running = 0;
    relay_output();
    printf("%s %d\n", token,
           WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status));
}

static void run_shell(char *script)
{
    int status;

    CHECK(!system("stty sane"));
    running = spawn_script(script, true);
    CHECK(waitid(P_PID, running, &(siginfo_t){}, WEXITED | WNOWAIT) == 0);
    /* The shell may have left the terminal to a group that is gone. */
    signal(SIGTTOU, SIG_IGN);
    status = tcsetpgrp(STDIN_FILENO, getpgrp()) ||
             tcsetattr(STDIN_FILENO, TCSADRAIN, &raw);
    signal(SIGTTOU, SIG_DFL);
    CHECK(!status);
    finish();
}

static void answer_bell(void)
{
    char bell[16], *request;

    CHECK(fgets(bell, sizeof(bell), stdin));
    if ( running )
    {
        kill(-running, SIGKILL);
        kill(running, SIGKILL);
        finish();
    }
    if ( strcmp(bell, "run\n") && strcmp(bell, "ask\n") &&
         strcmp(bell, "shell\n") )
        return;

    request = read_request();
    if ( !strcmp(bell, "shell\n") )
        run_shell(request);
    else if ( !strcmp(bell, "ask\n") )
        running = fork_question(request);
    else
        running = spawn_script(request, false);
    free(request);
}

int main(int argc, char **argv)
{
    if ( argc == 3 )
    {
        CHECK(store = xs_open(0));
        return ask_guest(atoi(argv[1]), argv[2], "");
    }

    setbuf(stdin, NULL);
    setbuf(stdout, NULL);
    CHECK(!tcgetattr(STDIN_FILENO, &raw));
    CHECK(!pipe2(output, O_CLOEXEC) && !fcntl(output[0], F_SETFL, O_NONBLOCK));
    puts("lab-ready");

    for ( ;; )
    {
        struct pollfd events[] = {
            { output[0], POLLIN, 0 },
            { running ? pidfd_open(running, 0) : -1, POLLIN, 0 },
            { STDIN_FILENO, POLLIN, 0 },
        };

        poll(events, 3, -1);
        if ( running )
            close(events[1].fd);

        if ( events[1].revents )
            finish();
        else if ( events[2].revents )
            answer_bell();
        else
            relay_output();
    }
}
