# C types for graph.py.
cimport cython
from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t

cdef uint64_t _ADDRESS_BITS
cdef int32_t _NONE
cdef uint64_t _ZONE_BITS, _LOWEST_ADDRESS

@cython.locals(found=uint64_t[:, ::1], index=Py_ssize_t, count=Py_ssize_t, value=uint64_t)
cpdef object candidates(uint64_t address, const uint64_t[::1] words, const unsigned char[::1] zones)

@cython.final
cdef class PointerGraph:
    cdef uint64_t[::1] _starts, _ends, _dead_starts, _dead_ends, _root_of, _births
    cdef int64_t[::1] _edge_ends
    cdef int32_t[::1] _edges
    cdef Py_ssize_t _count, _edge_count, _source, _dead
    cdef uint64_t _lowest, _span

    @cython.locals(index=Py_ssize_t, target=Py_ssize_t, near=Py_ssize_t, place=uint64_t,
                   is_weak=bint)
    cpdef void link(self, const uint64_t[:, ::1] found)
    @cython.locals(index=Py_ssize_t, target=Py_ssize_t)
    cpdef void add_roots(self, const uint64_t[::1] values, uint64_t origin)
    @cython.locals(low=Py_ssize_t, count=Py_ssize_t, half=Py_ssize_t)
    cdef inline Py_ssize_t _block_at(self, uint64_t value, Py_ssize_t near) noexcept
    @cython.locals(parents=int32_t[::1], leaders=int32_t[::1], queue=int32_t[::1],
                   block=Py_ssize_t, count=Py_ssize_t)
    cpdef tuple mark(self)
    @cython.locals(next_up=Py_ssize_t, edge=int64_t, block=int32_t, target=int32_t)
    cdef void _reach(self, int32_t[::1] parents, int32_t[::1] queue, Py_ssize_t count) noexcept
    @cython.locals(block=Py_ssize_t, count=Py_ssize_t, edge=int64_t, member=int32_t, target=int32_t)
    cdef void _group(self, int32_t[::1] parents, int32_t[::1] leaders, int32_t[::1] queue) noexcept
