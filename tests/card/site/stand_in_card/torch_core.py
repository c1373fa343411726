"""What the card changes in torch, outside `torch.cuda`."""

from pathlib import Path
from types import ModuleType
from typing import Any

from stand_in_card import library
from stand_in_card.library import card


def before_import(torch: ModuleType) -> None:
    """torch looks for its CUDA hooks only once, so the library must be there first."""
    library.load(Path(torch.__file__).parent)


def after_import(torch: ModuleType) -> None:
    real_compile = torch._TorchCompileInductorWrapper.__call__

    def compile_graph(backend: Any, graph: Any, inputs: Any, **options: Any) -> Any:
        """Inductor would make machine code, so a graph on the card runs operator by operator."""
        if not torch.cuda.is_initialized() or not _uses_card(graph):
            return real_compile(backend, graph, inputs, **options)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def new_storage(cls: type, *arguments: Any, **options: Any) -> Any:
        """A CPU build's constructor does not know the card's allocator, but its tensors do."""
        device = options.get("device")
        if device is None or torch.device(device).type != "cuda" or not card.is_visible():
            return torch._C.StorageBase.__new__(cls, *arguments, **options)
        content = arguments[0] if arguments else 0
        make = torch.empty if isinstance(content, int) else torch.tensor
        with torch._C._DisableTorchDispatch():
            return make(content, dtype=torch.uint8, device=device).untyped_storage()

    def resize_storage(storage: Any, size: int) -> Any:
        if not storage.is_cuda or not storage.resizable():
            return torch._C.StorageBase.resize_(storage, size)
        with torch.cuda.device(storage.device):
            card.resize_storage(storage._cdata, size)
        return storage

    torch.UntypedStorage.resize_ = resize_storage
    torch._TorchCompileInductorWrapper.__call__ = compile_graph
    torch.UntypedStorage.__new__ = staticmethod(new_storage)
    torch.backends.cuda.is_built = lambda: card.is_visible()


def _uses_card(graph: Any) -> bool:
    values = [node.meta.get("example_value") for node in graph.graph.nodes]
    # kernelgauge's fake GPU changes `is_cuda`, and leaves this attribute of a traced tensor alone.
    return any(str(getattr(value, "fake_device", "")).startswith("cuda") for value in values)
