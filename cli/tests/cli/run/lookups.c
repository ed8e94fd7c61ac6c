/* With DRIVER, a driver that only answers lookups. Otherwise a program that makes them all.
 *
 * The test writes `forms.h`, with a line for each request:
 *     FORM(name, version, flags, the symbol that it means, whether tallow takes that over)
 * and `symbols.h`, with SYMBOL(name) for what the driver exports, or ABSENT(name) for what not. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

enum { NOT_FOUND = 500, FUTURE = 99000 };

static const struct { const char *name; int version, flags; const char *symbol; int is_hooked; } forms[] = {
#define FORM(name, version, flags, symbol, is_hooked) {#name, version, flags, #symbol, is_hooked},
#include "forms.h"
};
#define FORMS (sizeof forms / sizeof *forms)

#ifdef DRIVER

#define SYMBOL(name) int name(void) { return 0; }
#define ABSENT(name)
#include "symbols.h"

/* For a function it gives the text of its symbol. A real one need not give the export either. */
static int find(const char *name, const void **function, int version, uint64_t flags) {
    int best = -1;
    for (size_t i = 0; i < FORMS; i++) {
        if (forms[i].flags != (int)flags || forms[i].version > version) continue;
        if (!strcmp(forms[i].name, name)) best = i;
    }
    /* That release changes this function's signature. */
    if (version == FUTURE && !strcmp(name, "cuMemFreeAsync")) *function = "cuMemFreeAsync_v2";
    else *function = best < 0 ? NULL : forms[best].symbol;
    return *function ? 0 : NOT_FOUND;
}

int cuGetProcAddress(const char *name, const void **function, int version, uint64_t flags) {
    return find(name, function, version, flags);
}

int cuGetProcAddress_v2(const char *name, const void **function, int version, uint64_t flags, int *found) {
    int status = find(name, function, version, flags);
    if (found) *found = status != 0;
    return 0;
}

#else

static void *driver;
static int faults;

static void *hook(const char *symbol) {
    return dlsym(dlopen("libtallow-host.so", RTLD_NOW | RTLD_NOLOAD), symbol);
}

static void expect(const char *name, int version, int flags, const char *symbol, int is_hooked) {
    const char *getters[] = {"cuGetProcAddress", "cuGetProcAddress_v2"};
    for (int i = 0; i < 2; i++) {
        int (*get)(const char *, void **, int, uint64_t, int *) = dlsym(driver, getters[i]);
        void *function = NULL;
        get(name, &function, version, flags, NULL);
        if (!symbol ? !function : is_hooked ? function == hook(symbol) : !strcmp(function, symbol)) continue;
        fprintf(stderr, "%s(%s, %d, %d) does not give %s\n", getters[i], name, version, flags, symbol);
        faults++;
    }
}

static void expect_exported(const char *name, int is_there) {
    void *handles[] = {driver, dlopen("libcuda.so", RTLD_NOW), RTLD_DEFAULT};
    for (int i = 0; i < 3; i++) {
        if (!!dlsym(handles[i], name) == is_there) continue;
        fprintf(stderr, "%s is %s\n", name, is_there ? "missing" : "offered");
        faults++;
    }
}

int main(void) {
    driver = dlopen("libcuda.so.1", RTLD_NOW);
    for (size_t i = 0; i < FORMS; i++) {
        expect(forms[i].name, forms[i].version, forms[i].flags, forms[i].symbol, forms[i].is_hooked);
    }
    expect("cuMemAllocAsync", FUTURE, 0, "cuMemAllocAsync", 1);
    expect("cuMemFreeAsync", FUTURE, 0, "cuMemFreeAsync_v2", 0);
    expect("cuCtxRecordEvent", 12050, 0, NULL, 0);
#define SYMBOL(name) expect_exported(#name, 1);
#define ABSENT(name) expect_exported(#name, 0);
#include "symbols.h"
    return faults != 0;
}

#endif
