"""On an accelerator, PyTorch gives a recurrent cell's gates to one operator, which it lacks on the CPU.

Here they are spelled out above autograd, which so finds their gradients. The last result is only a workspace.
"""

from typing import Any

import torch
from torch import Tensor


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm(of_input: Tensor, of_hidden: Tensor, cell: Tensor, bias: Any = None, hidden_bias: Any = None) -> Any:
    gates = _biased(of_input, bias) + _biased(of_hidden, hidden_bias)
    admit, forget, new, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * new.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def _gru(of_input: Tensor, of_hidden: Tensor, hidden: Tensor, bias: Any = None, hidden_bias: Any = None) -> Any:
    x, h = _biased(of_input, bias).chunk(3, 1), _biased(of_hidden, hidden_bias).chunk(3, 1)
    reset, update = torch.sigmoid(x[0] + h[0]), torch.sigmoid(x[1] + h[1])
    new = torch.tanh(x[2] + reset * h[2])
    return new + update * (hidden - new), new


KERNELS = {"_thnn_fused_lstm_cell": _lstm, "_thnn_fused_gru_cell": _gru}
