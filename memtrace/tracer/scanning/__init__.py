"""The leak scan: roots, the search of memory, and the findings that follow."""
