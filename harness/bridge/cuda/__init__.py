"""The front end for CUDA C++: builds of extensions, and the stand-in runtime that they run on."""
