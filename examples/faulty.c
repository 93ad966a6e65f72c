/* An address book with two leaks, and one block that stays allocated without being one. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct contact {
    char *name;
    struct contact *next;
};

char *title; /* still reachable at exit: no finding */

static struct contact *add_contact(struct contact *book, const char *line) {
    char *name = strdup(line);
    if (!strchr(name, '@'))
        return book; /* forgets `name` */
    struct contact *contact = malloc(sizeof *contact);
    *contact = (struct contact){name, book};
    return contact;
}

static void print_book(void) {
    const char *lines[] = {"sales@example.org", "no address", "help@example.org", "nor here"};
    struct contact *book = NULL;
    for (size_t i = 0; i < sizeof lines / sizeof *lines; i++)
        book = add_contact(book, lines[i]);
    for (struct contact *contact = book; contact; contact = contact->next)
        puts(contact->name);
    /* forgets `book`, and with it everything that only the book points to */
}

int main(void) {
    title = strdup("Contacts:");
    puts(title);
    print_book();
    return 0;
}
