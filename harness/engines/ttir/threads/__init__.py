"""Races between the threads of one program.

The emulator runs a program as one, so `watch` only finds suspects: one element touched twice, with
no explicit barrier between. The compiled kernel then says which threads those are (`layouts`), and
whether the compiler's own barriers order them (`barriers`).
"""
