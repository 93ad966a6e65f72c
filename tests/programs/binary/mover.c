/* Does what each line says, and loses a block on "leak". */
#define _GNU_SOURCE
#include <grp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

char *volatile sink;

__attribute__((noipa)) static void lose(void) {
    sink = strdup(sink); // lost
    sink = NULL;
}

__attribute__((noipa)) static void wipe_stack(void) {
    char stale[8192];
    explicit_bzero(stale, sizeof stale);
}

int main(void) {
    char line[4096];
    int failed = 0;
    for (puts("ready"); fflush(stdout), fgets(line, sizeof line, stdin); puts("done")) {
        line[strlen(line) - 1] = 0;
        if (!strcmp(line, "leak")) {
            sink = "a string long enough to be told from the others";
            lose();
            wipe_stack();
        } else if (!strcmp(line, "drop")) {
            failed |= setgroups(0, NULL) || setgid(65534) || setuid(65534);
        } else if (!strcmp(line, "daemon")) {
            failed |= daemon(0, 1);
        } else {
            failed |= chroot(line) || chdir("/");
        }
    }
    return failed;
}
