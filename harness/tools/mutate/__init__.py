"""Plant faults in an op's Triton kernels, to learn which of them its declaration would miss."""
