/* The guard's own messages. Nothing here allocates, or keeps a descriptor while the program runs.
 */
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "guard.h"

#define PREFIX "memtrace: "

enum { LINE_BYTES = 640 };

void (*log_callback)(const char *line, void *context);
void *log_context; /* outside `guard`, so that the leak scan sees it */

static int error_output = 2;

/* Many programs close stderr in an exit handler, before the guard's turn. */
void keep_stderr_for_exit(void) {
    long copy = system_call(__NR_fcntl, 2, F_DUPFD_CLOEXEC, 100, 0);
    error_output = copy >= 0 ? copy : 2;
}

long open_log(void) {
    long flags = O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC | O_NOCTTY;
    return guard.settings.log[0] ? system_call(__NR_open, (long)guard.settings.log, flags, 0666, 0)
                                 : -ENOENT;
}

static void write_line(const char *line, u64 length) {
    long file = open_log();
    while (system_call(__NR_write, file >= 0 ? file : error_output, (long)line, length, 0) ==
           -EINTR)
        ;
    if (file >= 0)
        system_call(__NR_close, file, 0, 0, 0);
}

/* Lines that begin with a space continue the one before, and get no prefix. */
void say(const char *format, ...) {
    char line[LINE_BYTES] = PREFIX;
    u64 start = format[0] == ' ' ? 0 : strlen(PREFIX);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line + start, sizeof line - start, format, arguments);
    va_end(arguments);
    u64 length = 0;
    for (; line[length]; length++)
        if ((u8)line[length] < ' ' || line[length] == 0x7f)
            line[length] = '?';
    if (log_callback)
        return log_callback(line, log_context);
    line[length] = '\n';
    write_line(line, length + 1);
}

void say_stack(const char *title, u32 id) {
    const u64 *frames;
    enum entry entry;
    u32 depth = stack_frames(id, &frames, &entry);
    if (depth && title)
        say("  %s at", title);
    for (u32 index = 0; index < depth; index++) {
        char name[LINE_BYTES - 32];
        name_code(frames[index] - 1, name, sizeof name);
        say("    %s", name);
        if (!strncmp(name, "main ", 5))
            break;
    }
}
