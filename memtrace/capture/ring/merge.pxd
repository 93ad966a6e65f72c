cimport cython

ctypedef unsigned long long u64

cdef class Merger:
    cdef u64[::1] ring, starts, masks, active, due
    cdef readonly u64[::1] heads, tails, note
    cdef int active_count
    cdef u64 watermark
    cdef public u64 time
    cdef public Py_ssize_t count

    @cython.locals(index=int, lane=u64, last=u64)
    cpdef bint look(self)

    @cython.locals(lane=int, head=u64)
    cdef bint read_heads(self)

    @cython.locals(lane=int)
    cpdef release(self)

    @cython.locals(earliest=int, first=u64, second=u64, index=int, lane=int, stamp=u64, outcome=int)
    cpdef int merge(self, u64[::1] events, u64[::1] sites)

    @cython.locals(
        start=u64, mask=u64, position=u64, head=u64, to=u64, room=u64, known=u64, outcome=int,
        at=u64, stamp=u64, address=u64, size=u64, stack=u64, last=u64, rest=u64, kind=u64,
        total=u64, multiplier=u64, payload=u64, word=u64, fields=u64,
    )
    cdef int take_run(self, int lane, u64 until, u64[::1] events, u64[::1] sites)
