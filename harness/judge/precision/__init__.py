"""The second question: are the kernel's roundings of the ordinary sort?"""
