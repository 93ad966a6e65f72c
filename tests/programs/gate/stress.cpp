// A threaded, forking program that checks all of its own results and has no heap error.
// It prints "ready", answers each line with "alive" once every worker has made progress, and ends
// with its input. A wrong result aborts it. A call that fails with EINTR is counted in the answer.
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <dlfcn.h>
#include <malloc.h>
#include <new>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/wait.h>
#include <thread>
#include <unistd.h>
#include <vector>

#define CHECK(condition)                                                                           \
    ((condition) ? (void)0 : (fprintf(stderr, "wrong: %s\n", #condition), abort()))

static std::atomic<long> interruptions, signals_taken;
static const bool throws = !getenv("NEW_ABORTS");          // as in mimalloc
static const bool fork_safe = !getenv("FORK_KEEPS_LOCKS"); // as in tcmalloc
static volatile size_t too_much = ~size_t{0} / 2;

struct Blocks {
    enum { SLOTS = 64 };
    unsigned char *blocks[SLOTS] = {};
    size_t sizes[SLOTS] = {};
    unsigned seed = 1;

    void step() {
        unsigned slot = rand_r(&seed) % SLOTS, choice = rand_r(&seed) % 6;
        size_t size = 1 + rand_r(&seed) % 2000;
        unsigned char *&block = blocks[slot];
        for (size_t at = 0; at < sizes[slot]; at += 97)
            CHECK(block[at] == slot);
        if (choice)
            free(block);
        if (choice == 0)
            block = (unsigned char *)realloc(block, size);
        else if (choice == 1)
            block = (unsigned char *)calloc(size, 1), CHECK(!block[size - 1]);
        else if (choice == 2)
            CHECK(!posix_memalign((void **)&block, 64, size));
        else if (choice == 3)
            block = (unsigned char *)memalign(8, size);
        else
            block = (unsigned char *)malloc(size);
        CHECK(malloc_usable_size(block) >= size);
        memset(block, slot, sizes[slot] = size);
    }

    void run(int steps) {
        while (steps--)
            step();
    }

    ~Blocks() {
        for (auto block : blocks)
            free(block);
    }
};

static void allocate() {
    static thread_local Blocks blocks;
    blocks.run(300);
}

// The handler is likely to have interrupted the first bytes of an allocator function.
static void call_under_signals() {
    for (int calls = 0; calls < 20000; calls++) {
        void *volatile nothing = nullptr;
        free(nothing);
        errno = EDOM;
        void *volatile block = malloc(24);
        CHECK(errno == EDOM);
        free(block);
    }
}

static void on_signal(int) {
    int saved = errno;
    signals_taken++;
    usleep(500);
    errno = saved;
}

static void throw_from_new() {
    bool caught = false;
    try {
        char *volatile block = new char[throws ? too_much : 1];
        delete[] block;
    } catch (const std::bad_alloc &) {
        caught = true;
    }
    CHECK(caught == throws);
    std::vector<long> numbers(100, 7);
    CHECK(numbers[99] == 7);
}

static void fork_and_allocate() {
    pid_t child = fork();
    if (!child) {
        Blocks().run(fork_safe ? 100 : 0);
        _exit(42);
    }
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 42 << 8);
    usleep(20000);
}

static void start_thread() {
    std::thread([] { Blocks().run(20); }).join();
    usleep(2000);
}

static void load_library() {
    void *library = dlopen("libresolv.so.2", RTLD_NOW);
    CHECK(library && !dlclose(library));
    usleep(20000);
}

static void block_in_calls() {
    static int poller = epoll_create1(0);
    epoll_event event;
    timespec time = {0, 3000000};
    sigset_t before, during, after;
    pthread_sigmask(SIG_SETMASK, nullptr, &before);
    sigfillset(&during);
    for (int result : {epoll_wait(poller, &event, 1, 3), nanosleep(&time, nullptr),
                       ppoll(nullptr, 0, &time, &during)})
        interruptions += result != 0;
    pthread_sigmask(SIG_SETMASK, nullptr, &after);
    CHECK(!memcmp(&before, &after, 8));
}

static void compute() {
    volatile double start = 1;
    double sum = 0;
    long total = 0;
    for (long step = 0; step < 50000; step++)
        sum += start * step, total += step * 3 ^ 5;
    static const long expected = total;
    CHECK(sum == 1249975000.0 && total == expected);
}

int main() {
    signal(SIGUSR1, on_signal);
    void (*jobs[])() = {call_under_signals, allocate,     allocate,       throw_from_new, compute,
                        fork_and_allocate,  start_thread, block_in_calls, load_library};
    static std::atomic<long> progress[sizeof jobs / sizeof *jobs];
    static std::atomic<bool> running{true};
    std::vector<std::thread> threads;
    for (auto job : jobs)
        threads.emplace_back([job, &rounds = progress[threads.size()]] {
            for (; running; rounds++)
                job(), usleep(1000);
        });
    std::thread signaller([target = threads[0].native_handle()] {
        while (running)
            pthread_kill(target, SIGUSR1), usleep(700);
    });
    sigset_t mask;
    pthread_sigmask(SIG_SETMASK, nullptr, &mask);
    for (auto &rounds : progress)
        while (!rounds)
            usleep(1000);
    puts("ready");
    fflush(stdout);
    for (char line[64]; fgets(line, sizeof line, stdin); fflush(stdout)) {
        for (auto &rounds : progress)
            for (long before = rounds; rounds == before;)
                usleep(500);
        for (long before = signals_taken; signals_taken == before;)
            usleep(500);
        sigset_t now;
        pthread_sigmask(SIG_SETMASK, nullptr, &now);
        CHECK(!memcmp(&mask, &now, 8));
        printf("alive %ld\n", interruptions.exchange(0));
    }
    CHECK(feof(stdin));
    running = false;
    signaller.join();
    for (auto &thread : threads)
        thread.join();
}
