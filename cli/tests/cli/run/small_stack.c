/* Makes its first allocation on a thread with a small stack. */

#include <pthread.h>

#include "driver.h"

/* An optimised build needs only 16 KiB. */
enum { STACK_BYTES = 48 << 10 };

static void *allocate(void *unused) {
    use_card(0);
    allocate_and_free(3 * MIB, PER_THREAD_STREAM);
    return unused;
}

int main(void) {
    pthread_attr_t attributes;
    pthread_t thread;
    use_card(0);
    OK(pthread_attr_init(&attributes));
    OK(pthread_attr_setstacksize(&attributes, STACK_BYTES));
    OK(pthread_create(&thread, &attributes, allocate, NULL));
    OK(pthread_join(thread, NULL));
}
