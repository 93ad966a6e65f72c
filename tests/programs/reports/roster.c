/* A student's program. The argument picks a mistake. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct student {
    char *name;
    struct student *next;
};

static struct student *everyone;

static struct student *enrol(const char *name, struct student *next) {
    struct student *added = malloc(sizeof *added); /* node */
    added->name = strdup(name);                    /* name */
    added->next = next;
    return added;
}

static void dismiss(struct student *list) {
    while (list) {
        struct student *next = list->next;
        free(list->name);
        free(list);
        list = next;
    }
}

static void free_twice(void) {
    char *note = malloc(24); /* note */
    free(note);              /* first free */
    free(note);              /* second free */
}

int main(int count, char **arguments) {
    char mistake[16] = "";
    if (count > 1)
        strncpy(mistake, arguments[1], sizeof mistake - 1);
    else if (scanf("%15s", mistake) != 1)
        return 0;
    for (int i = 0; i < 3; i++)
        everyone = enrol("hunter2", everyone);
    if (!strcmp(mistake, "twice"))
        free_twice();
    if (!strcmp(mistake, "lose"))
        everyone = NULL;
    if (strcmp(mistake, "keep"))
        dismiss(everyone);
    puts("done");
    return 0;
}
