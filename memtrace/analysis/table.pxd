# C types for table.py.
cimport cython
from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uint64_t

cdef packed struct Event:
    uint64_t time, address, size, stack
    uint32_t thread
    uint8_t kind, family
    uint16_t detail

cdef packed struct Slot:
    uint64_t address, size, time
    uint32_t site, freed_by

cdef packed struct Totals:
    int64_t live_bytes, live_count, allocations, allocated_bytes, peak_bytes, peak_number

cdef uint8_t _ALLOCATE, _FREE, _RESIZE_BEGIN, _RESIZE_END, _RESIZE_FAILED, _LOSS
cdef uint8_t _FIRST_OTHER_FAMILY
cdef uint32_t _LIVE, _NO_SITE
cdef uint64_t _SPREAD
cdef Py_ssize_t _FETCHED_TOGETHER

@cython.final
cdef class BlockTable:
    cdef public bint whole
    cdef public int64_t allocations, frees, live_bytes, live_count, peak_bytes, lost_events
    cdef public int64_t resizes_in_flight
    cdef public list faults
    cdef object _slot_array, _site_array, _is_judged
    cdef Slot[::1] _slots
    cdef Totals[::1] _sites
    cdef Event _last_unknown
    cdef uint64_t _fetched, _capacity, _used, _most_used
    cdef int64_t _peak_number
    cdef dict _strays, _double_frees

    @cython.locals(index=Py_ssize_t, event=Event, others=bint)
    cpdef bint apply(self, const Event[::1] events, uint64_t site_count)
    @cython.locals(index=Py_ssize_t, home=uint64_t, seen=uint64_t)
    cdef void _fetch(self, const Event[::1] events, Py_ssize_t first) noexcept
    @cython.locals(addresses=uint64_t[::1], blocks=Slot[::1], count=Py_ssize_t, index=Py_ssize_t,
                   first=Py_ssize_t, end=Py_ssize_t, slot=uint64_t)
    cpdef object live_blocks(self)
    cdef void _copy_to(self, BlockTable child)
    cdef void _add_stray(self, Event event, Py_ssize_t around)
    cdef void _add_double_free(self, Event event, Py_ssize_t index)
    cdef object _fault(self, kind, Event event, Py_ssize_t index)
    cdef inline uint64_t _home(self, uint64_t address) noexcept
    @cython.locals(index=uint64_t)
    cdef inline uint64_t _find(self, uint64_t address) noexcept
    cdef inline void _count(self, uint32_t site, int64_t size, int64_t blocks) noexcept
    @cython.locals(index=uint64_t)
    cdef inline void _allocate(self, Event event) noexcept
    @cython.locals(index=uint64_t)
    cdef inline void _free(self, Event event)
    @cython.locals(index=uint64_t)
    cdef void _revive(self, uint64_t address) noexcept
    @cython.locals(index=uint64_t, home=uint64_t, wrapped=bint)
    cdef void _remove(self, uint64_t hole) noexcept
    cdef void _judge(self, Event event, uint64_t index)
    @cython.locals(index=uint64_t)
    cdef Py_ssize_t _block_around(self, uint64_t address) noexcept
    @cython.locals(old=Slot[::1], index=Py_ssize_t, oldest=uint64_t)
    cdef void _rebuild(self)
    cdef void _use_slots(self, slots)
