/* Loads the library that a line names, or unloads the last one on an empty line. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

static void *serve(void *plugin) {
    char line[4096];
    for (puts("ready"); fflush(stdout), fgets(line, sizeof line, stdin);) {
        line[strlen(line) - 1] = 0;
        if (*line)
            printf("done %p\n", dlsym(plugin = dlopen(line, RTLD_NOW), "entry"));
        else
            printf("done %d\n", dlclose(plugin));
    }
    return NULL;
}

int main(int count, char **arguments) {
    pthread_t thread;
    pthread_create(&thread, NULL, serve, NULL);
    if (count > 1)
        pthread_exit(arguments);
    pthread_join(thread, NULL);
}
