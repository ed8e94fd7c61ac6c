/* Uses signals as ordinary programs do. The argument names the scenario. */

#include <signal.h>
#include <sys/resource.h>

#include "driver.h"

enum { FROM_HANDLER = 42 };

static void leave(int signal) {
    (void)signal;
    /* Time for tallow's own thread to run into the locks that this one holds. */
    usleep(20000);
    exit(FROM_HANDLER);
}

/* The signal comes when the trace grows too large, so tallow is writing it, under its locks. */
static void exit_from_a_handler(void) {
    signal(SIGXFSZ, leave);
    OK(setrlimit(RLIMIT_FSIZE, &(struct rlimit){16384, 16384}));
    for (;;) allocate_and_free(MIB, PER_THREAD_STREAM);
}

/* If any thread had the signal unblocked, it would end the process. */
static void wait_for_a_signal(void) {
    sigset_t set;
    int signal;
    sigemptyset(&set);
    sigaddset(&set, SIGTERM);
    OK(sigprocmask(SIG_BLOCK, &set, NULL));
    OK(kill(getpid(), SIGTERM));
    usleep(20000);
    OK(sigwait(&set, &signal));
}

int main(int count, char **arguments) {
    alarm(HANG_SECONDS);
    use_card(0);
    allocate_and_free(MIB, PER_THREAD_STREAM);
    if (!strcmp(arguments[count - 1], "exit")) exit_from_a_handler();
    else wait_for_a_signal();
}
