/* A plug-in that binds straight to the C++ runtime trades objects with its host. */
// modes: probes guard fence
// build: $CC -O2 -g -shared -fPIC -DPLUGIN "$SRC" -o plugin.so && $CC -O2 -g "$SRC" -o "$OUT" -ldl
// prints: done
#include <cstdio>
#include <dlfcn.h>

#ifdef PLUGIN

int *volatile own;

extern "C" int *trade(int *one, int *many) {
    delete one;
    delete[] many;
    delete (own = new int);
    return new int[4];
}

#else

int main() {
    void *plugin = dlopen("./plugin.so", RTLD_NOW | RTLD_DEEPBIND);
    auto trade = reinterpret_cast<int *(*)(int *, int *)>(dlsym(plugin, "trade"));
    delete[] trade(new int, new int[8]);
    std::puts("done");
}

#endif
