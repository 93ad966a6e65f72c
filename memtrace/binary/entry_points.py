"""The functions through which each known allocator hands out and takes back blocks."""

STANDARD = """
    malloc:size calloc:count,size realloc:ptr,size free:ptr
    memalign:_,size aligned_alloc:_,size posix_memalign:out,_,size valloc:size pvalloc:size
    cfree:ptr free_sized:ptr free_aligned_sized:ptr
"""

# The C libraries' own versions of these call the standard functions.
EXTENSIONS = "reallocarray:ptr,count,size reallocf:ptr,size"

_OPERATOR_FORMS = ("", "RKSt9nothrow_t", "St11align_val_t", "St11align_val_tRKSt9nothrow_t")
OPERATORS = " ".join(
    [f"_Z{new}m{form}:size" for new in ("nw", "na") for form in _OPERATOR_FORMS]
    + [
        f"_Z{delete}Pv{form}:ptr"
        for delete in ("dl", "da")
        for form in (*_OPERATOR_FORMS, "m", "mSt11align_val_t")
    ]
)

JEMALLOC_PREFIXES = ("", "je_", "_rjem_")
JEMALLOC = "mallocx:size rallocx:ptr,size dallocx:ptr sdallocx:ptr"

TCMALLOC = """
    malloc_skip_new_handler:size
    new:size new_nothrow:size new_aligned:size new_aligned_nothrow:size
    newarray:size newarray_nothrow:size newarray_aligned:size newarray_aligned_nothrow:size
    delete:ptr delete_sized:ptr delete_nothrow:ptr
    delete_aligned:ptr delete_sized_aligned:ptr delete_aligned_nothrow:ptr
    deletearray:ptr deletearray_sized:ptr deletearray_nothrow:ptr
    deletearray_aligned:ptr deletearray_sized_aligned:ptr deletearray_aligned_nothrow:ptr
"""

# Each of these also comes as mi_heap_NAME and mi_theap_NAME, with a heap as the first argument.
MIMALLOC_PER_HEAP = """
    malloc:size zalloc:size calloc:count,size mallocn:count,size malloc_small:size
    zalloc_small:size realloc:ptr,size reallocn:ptr,count,size reallocf:ptr,size
    rezalloc:ptr,size recalloc:ptr,count,size
    malloc_aligned:size malloc_aligned_at:size zalloc_aligned:size zalloc_aligned_at:size
    calloc_aligned:count,size calloc_aligned_at:count,size
    realloc_aligned:ptr,size realloc_aligned_at:ptr,size
    rezalloc_aligned:ptr,size rezalloc_aligned_at:ptr,size
    recalloc_aligned:ptr,count,size recalloc_aligned_at:ptr,count,size
    alloc_new:size alloc_new_n:count,size strdup:_ strndup:_
"""
MIMALLOC = """
    aligned_recalloc:ptr,count,size aligned_offset_recalloc:ptr,count,size
    free_size:ptr free_aligned:ptr free_size_aligned:ptr
    new:size new_aligned:size new_nothrow:size new_aligned_nothrow:size new_n:count,size
    new_realloc:ptr,size new_reallocn:ptr,count,size
    umalloc:size umalloc_small:size umalloc_aligned:size uzalloc_small:size uzalloc_aligned:size
    ucalloc:count,size urealloc:ptr,size ufree:ptr free_small:ptr
"""

MAPPINGS = "mmap:_,size munmap:ptr,size mremap:ptr,_,size"
