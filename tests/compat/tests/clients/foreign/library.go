// A Go library whose runtime handles SIGSEGV and SIGURG on the alternate signal stack.
package main

import "C"

import "runtime"

//go:noinline
func sumBelow(depth int) int {
	if depth == 0 {
		return 0
	}
	return depth + sumBelow(depth-1)
}

// Computes on small goroutine stacks during collections, then recovers from a nil dereference.
//
//export computeAndRecover
func computeAndRecover(value C.int) (result C.int) {
	defer func() {
		if recover() != nil {
			result = value
		}
	}()
	done := make(chan int)
	go func() {
		runtime.GC()
		done <- sumBelow(10)
	}()
	for round := 0; round < 200000; round++ {
		sumBelow(round % 8)
	}
	<-done
	var pointer *C.int
	return *pointer
}

func main() {}
