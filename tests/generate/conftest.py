collect_ignore = ["mxfp4_ops.py"]  # Two of its ops are broken on purpose.
