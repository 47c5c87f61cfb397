"""PyTorch's copy-on-write mark, which is an exact dirty bit.

`torch._lazy_clone` sets it, and every write through PyTorch clears it, as does handing the memory to another library.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

is_marked = torch._C._is_cow_tensor


def mark(views: Sequence[torch.Tensor]) -> bool:
    """Takes the known tensors of one storage. A view in NumPy or DLPack holds one of those, or the storage."""
    others = torch._C._storage_Use_Count(views[0].untyped_storage()._cdata) - len(views) - 1  # One is Python's.
    if others or any(view._use_count() > 1 for view in views):
        return False
    _keep_resizable()
    try:
        torch._lazy_clone(views[0].detach())  # The clone is dropped at once, so nothing is ever copied.
    except RuntimeError:
        return False
    return True


@functools.cache
def _keep_resizable() -> None:
    """PyTorch 2.14 refuses every write to a storage that was resized while marked. So a resize first unmarks it."""
    torch._lazy_clone(x := torch.zeros(1, device="cpu"))
    try:
        x.resize_(64).zero_()
    except RuntimeError:
        for owner, name in ((torch.UntypedStorage, "resize_"), (torch.Tensor, "resize_"), (torch.Tensor, "resize_as_")):
            setattr(owner, name, _unmarking(getattr(owner, name)))


def _unmarking(resize: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(resize)
    def unmarked(x: Any, *args: Any, **kwargs: Any) -> Any:
        is_plain = type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout == torch.strided
        if x.device.type == "cpu" and (is_marked(x) if is_plain else type(x) is torch.UntypedStorage):
            x.data_ptr()  # That hands out the memory.
        return resize(x, *args, **kwargs)

    return unmarked
