import torch


def softmax(x):
    return torch.softmax(x, -1)


def silu(x):
    return torch.nn.functional.silu(x)
