package main

import "os"

var kept *os.File

//go:noinline
func openAndForget(path string) {
	kept, _ = os.Open(path)
}

func main() {
	closed, _ := os.Open(os.Args[1])
	closed.Close()
	openAndForget(os.Args[2])
}
