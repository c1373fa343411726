"""Turns a kernel's statements into the instructions that the native machine runs."""
