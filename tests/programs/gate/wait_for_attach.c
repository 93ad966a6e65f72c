/* Linked into a case, this holds it before its own constructors until a line comes. */
#include <stdlib.h>
#include <unistd.h>

__attribute__((constructor(101))) static void wait_for_attach(void) {
    char line;
    if (getenv("WAIT_FOR_ATTACH") && !unsetenv("WAIT_FOR_ATTACH") && write(1, "ready\n", 6) == 6)
        if (read(0, &line, 1) != 1)
            _exit(2);
}
