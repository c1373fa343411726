"""What runs a launch on a CPU. Nothing here imports torch or Triton."""
