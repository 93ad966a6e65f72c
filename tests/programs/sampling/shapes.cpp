// Uses memory in the shapes that its arguments name, at a steady pace, until its input ends.
// usage: shapes BYTES_PER_SECOND SHAPE...
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <sys/mman.h>
#include <thread>
#include <unistd.h>
#include <vector>

constexpr size_t BLOCK = 1000;
static size_t per_second; // steps

struct Node {
    Node *next;
    char payload[BLOCK - sizeof(Node *)];
};

static void *touched(void *block, size_t size = BLOCK) {
    memset(block, 1, size);
    asm volatile("" : : "r"(block) : "memory");
    return block;
}

static void free_list(Node *&head) {
    while (Node *node = head) {
        head = node->next;
        free(node);
    }
}

#define SHAPE(name) extern "C" [[gnu::noipa]] void name([[maybe_unused]] size_t step)
#define PUSH(head)                                                                                 \
    Node *node = static_cast<Node *>(touched(malloc(BLOCK)));                                      \
    node->next = head;                                                                             \
    head = node

SHAPE(lose) { touched(malloc(BLOCK)); }

static Node *hoarded; // freed only at exit
SHAPE(hoard) { PUSH(hoarded); }

SHAPE(append) {
    static char *text;
    static size_t length;
    text = static_cast<char *>(realloc(text, length + BLOCK));
    touched(text + length);
    length += BLOCK;
}

SHAPE(push_back) {
    static auto &nodes = *new std::vector<Node>;
    touched(&nodes.emplace_back());
}

SHAPE(map_pages) {
    if (step % 64 == 0)
        touched(mmap(0, 64 * BLOCK, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0),
                64 * BLOCK);
}

SHAPE(request) { free(touched(malloc(BLOCK))); }

// Full after half a second.
SHAPE(cache) {
    static auto &slots = *new std::vector<void *>(per_second / 2);
    void *&slot = slots[step % slots.size()];
    free(slot);
    slot = touched(malloc(BLOCK));
}

// Fills for half a second, then empties.
SHAPE(batch) {
    static Node *head;
    if (step % (per_second / 2) == 0)
        free_list(head);
    PUSH(head);
}

// Full from the start, and takes a minute to turn over.
SHAPE(pool) {
    static auto &slots = *new std::vector<void *>(60 * per_second);
    for (size_t i = step ? step % slots.size() : 0, n = step ? 1 : slots.size(); n--; i++) {
        free(slots[i]);
        slots[i] = touched(malloc(BLOCK));
    }
}

int main(int argc, char **argv) {
    const std::map<std::string, void (*)(size_t)> known = {
        {"lose", lose},           {"hoard", hoard},         {"append", append},
        {"push_back", push_back}, {"map_pages", map_pages}, {"request", request},
        {"cache", cache},         {"batch", batch},         {"pool", pool},
    };
    per_second = atol(argv[1]) / BLOCK;
    std::vector<void (*)(size_t)> shapes;
    for (int i = 2; i < argc; i++)
        shapes.push_back(known.at(argv[i]));

    std::atomic<bool> running{true};
    std::thread worker([&] {
        std::chrono::steady_clock::time_point start;
        for (size_t step = 0; running; step++) {
            for (auto shape : shapes)
                shape(step);
            if (step == 0) {
                puts("ready"), fflush(stdout);
                start = std::chrono::steady_clock::now();
            }
            if (step % 16 == 0)
                std::this_thread::sleep_until(start +
                                              std::chrono::duration<double>(1. * step / per_second));
        }
    });
    while (getchar() != EOF) {
    }
    running = false;
    worker.join();
    free_list(hoarded);
}
