/* new T[0] points past its block, and unsynchronised streams keep buffers for good. */
// modes: probes guard fence
// flags: -pthread
// prints: done
#include <future>
#include <iostream>
#include <string>

std::string *volatile none;
volatile int zero;
thread_local std::string name(100, 'x');

int main() {
    std::ios::sync_with_stdio(false);
    none = new std::string[zero];
    std::async(std::launch::async, [] { return name; }).get();
    std::cout << "done" << name.size() << std::endl;
}
