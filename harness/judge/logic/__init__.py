"""The first question: with no rounding, does the kernel compute what the reference does?"""
