// Calls C from goroutines whose stacks keep moving, and keeps C's blocks in Go's heap.
package main

/*
#include <stdlib.h>
static void *volatile sink;
static void lose(void) {
	for (int i = 0; i < 100; i++)
		sink = calloc(1, 72); // lost
	sink = 0;
}
*/
import "C"

import (
	"fmt"
	"runtime"
	"sync"
	"unsafe"
)

var kept [8][]unsafe.Pointer

func descend(worker, depth int) int {
	var padding [64]int
	padding[depth%64] = depth
	C.free(unsafe.Pointer(C.CString("text")))
	if depth == 0 {
		kept[worker] = append(kept[worker], C.malloc(40))
		runtime.GC()
		return 0
	}
	return descend(worker, depth-1) + padding[depth%64]
}

func main() {
	fmt.Println("ready")
	fmt.Scanln()
	var group sync.WaitGroup
	for worker := range kept {
		group.Add(1)
		go func(worker int) {
			descend(worker, 300)
			group.Done()
		}(worker)
	}
	group.Wait()
	C.lose()
	fmt.Println("done")
	fmt.Scanln()
}
