// Prints all that a process can observe about itself, or counts the signals that it gets.
// It is in C because other runtimes change their process before their first line runs.

#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/personality.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <termios.h>
#include <unistd.h>

static void print_file(FILE *out, const char *name) {
    char path[64], line[8192];
    snprintf(path, sizeof path, "/proc/self/%s", name);
    FILE *file = fopen(path, "re");
    while (file && fgets(line, sizeof line, file)) {
        fprintf(out, "%s %s%s", name, line, strchr(line, '\n') ? "" : "\n");
    }
    if (file) fclose(file);
}

static void print_link(FILE *out, const char *name) {
    char path[300], target[4096] = "";
    snprintf(path, sizeof path, "/proc/self/%s", name);
    if (readlink(path, target, sizeof target - 1) > 0) fprintf(out, "%s %s\n", name, target);
}

static void print_folder(FILE *out, const char *name) {
    char path[300];
    snprintf(path, sizeof path, "/proc/self/%s", name);
    DIR *folder = opendir(path);
    for (struct dirent *entry; folder && (entry = readdir(folder));) {
        snprintf(path, sizeof path, "%s/%s", name, entry->d_name);
        print_link(out, path);
    }
    if (folder) closedir(folder);
}

static int observe(const char *path, char **arguments) {
    int errno_at_start = errno, death_signal = 0, is_subreaper = 0, flags[32];
    for (int fd = 0; fd < 32; fd++) flags[fd] = fcntl(fd, F_GETFL);
    FILE *out = fopen(path, "we");
    if (!out) return 1;
    for (; *arguments; arguments++) fprintf(out, "argument %s\n", *arguments);
    for (char **entry = environ; *entry; entry++) fprintf(out, "variable %s\n", *entry);
    for (int fd = 0; fd < 32; fd++) fprintf(out, "descriptor %d %x %d\n", fd, flags[fd], isatty(fd));
    const char *files[] = {"status", "limits", "maps", "cgroup", "oom_score_adj", "coredump_filter", "timerslack_ns"};
    for (size_t at = 0; at < sizeof files / sizeof *files; at++) print_file(out, files[at]);
    print_folder(out, "fd");
    print_folder(out, "ns");
    print_link(out, "cwd");
    print_link(out, "exe");
    prctl(PR_GET_PDEATHSIG, &death_signal);
    prctl(PR_GET_CHILD_SUBREAPER, &is_subreaper);
    fprintf(out, "errno %d\ndeath signal %d\nsubreaper %d\n", errno_at_start, death_signal, is_subreaper);
    fprintf(out, "dumpable %d\npersonality %x\n", prctl(PR_GET_DUMPABLE), personality(0xffffffff));
    fprintf(out, "priority %d %d\n", getpriority(PRIO_PROCESS, 0), sched_getscheduler(0));
    fprintf(out, "secure %lu\n", getauxval(AT_SECURE));
    struct termios modes = {0};
    int terminal = open("/dev/tty", O_RDWR | O_CLOEXEC);
    tcgetattr(terminal, &modes);
    fprintf(out, "terminal %d %d %x\n", terminal >= 0, tcgetpgrp(terminal) == getpgrp(), modes.c_lflag);
    return fclose(out) ? 1 : 7;
}

// Prints each signal's number and value, until the last real-time one comes.
static int count_signals(int death_signal) {
    sigset_t all;
    siginfo_t info;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, NULL);
    if (death_signal > 0) prctl(PR_SET_PDEATHSIG, death_signal);
    dprintf(1, "ready %d\n", getpid());
    for (;;) {
        if (sigwaitinfo(&all, &info) < 0) continue;
        if (info.si_signo == SIGRTMAX) return 0;
        dprintf(1, "%d %d\n", info.si_signo, info.si_code == SI_QUEUE ? info.si_value.sival_int : 0);
    }
}

int main(int count, char **arguments) {
    if (count == 3 && !strcmp(arguments[1], "observe")) return observe(arguments[2], arguments);
    if (count == 3 && !strcmp(arguments[1], "signals")) return count_signals(atoi(arguments[2]));
    fputs("usage: observer observe FILE | observer signals DEATH_SIGNAL\n", stderr);
    return 2;
}
