// Leaks through each allocator, from plain, inlined and library frames.
#include <cstdlib>
#include <cstring>
#include <new>
#include <string>
#include <vector>

static void *volatile sink;

namespace school {
template <class T> struct Desk {
    static void furnish() { sink = new std::vector<T>(3, T(40, 'x')); }
};

#define LEAK(name, expression)                                                                     \
    [[gnu::noinline]] void name() {                                                                \
        sink = expression;                                                                         \
    }
LEAK(by_malloc, malloc(8))
LEAK(by_calloc, calloc(2, 8))
LEAK(by_realloc, realloc(sink = nullptr, 24))
LEAK(by_aligned_alloc, aligned_alloc(64, 64))
LEAK(by_strdup, strdup("text"))
LEAK(by_new, new int)
LEAK(by_new_array, new int[4])
LEAK(by_nothrow_new, new (std::nothrow) int[5])
} // namespace school

int main() {
    using namespace school;
    Desk<std::string>::furnish();
    for (auto leak : {by_calloc, by_realloc, by_aligned_alloc, by_strdup, by_new, by_new_array,
                      by_nothrow_new, by_malloc})
        leak();
    sink = nullptr;
}
