/* Exits while another thread's dlopen waits for the rest of a library, which is a named pipe. */
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

static void *load(void *path) {
    return dlopen(path, RTLD_NOW);
}

int main(void) {
    char *path = "./library.so";
    pthread_t thread;
    if (mkfifo(path, 0600) || pthread_create(&thread, NULL, load, path))
        return 1;
    int writer = open(path, O_WRONLY);
    dup2(writer, 0);
    close(writer);
    int unread = write(0, "x", 1);
    while (unread > 0 && ioctl(0, FIONREAD, &unread) == 0)
        usleep(1000);
    _exit(unread);
}
