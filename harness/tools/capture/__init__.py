"""Record the calls that a command makes of a kernel, and write a declaration from them."""
