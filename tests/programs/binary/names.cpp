#include <cstdio>
#include <cstdlib>

namespace shop {
__attribute__((noipa)) void *where() {
    return __builtin_return_address(0);
}

struct Cart {
    __attribute__((always_inline)) void add(int) {
        std::printf("%p\n", where()); // innermost
    }
};

__attribute__((noinline)) static void fill(long count) {
    Cart().add(count); // inlined here
    std::fflush(stdout);
}
} // namespace shop

int main(int count, char **) {
    shop::fill(count);
}
