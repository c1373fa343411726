"""Races between the threads of one program.

The emulator runs all of a program's threads together, so `watch` only finds suspects: one element
touched twice, with no explicit barrier between. The compiled kernel then says which threads those
are (`layouts`), and whether the compiler's own barriers order them (`barriers`).
"""
