"""Stands in for FlashAttention's compiled extension, which Vortex imports beside its Triton ops."""
