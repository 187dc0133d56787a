"""What autograd's record of a model's output proves about the model."""

from torch import Tensor

# The names of autograd's operations begin with these.
_VIEWS = ("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Clone", "ToCopy", "Alias")
_MOVES = (*_VIEWS, "Select", "Slice", "Transpose", "TBackward", "Permute")
_SQUASHES = ("Softmax", "Sigmoid", "Hardsigmoid", "Tanh")


def find_squash(output: Tensor) -> str | None:
    """The name of the last operation, if it bounds the output. A log-softmax does not."""
    last = output.grad_fn
    while last and last.name().startswith(_MOVES):
        last = last.next_functions[0][0]
    is_squash = last is not None and last.name().startswith(_SQUASHES)
    return last.name().partition("Backward")[0].lower() if last and is_squash else None


def find_leaves(output: Tensor) -> dict[int, Tensor]:
    """The tensors that a gradient of `output` would reach, by their ids."""
    steps, waiting = set(), [output.grad_fn]
    while waiting:
        if (step := waiting.pop()) and step not in steps:
            steps.add(step)
            waiting += [earlier for earlier, _ in step.next_functions]
    leaves = (getattr(step, "variable", None) for step in steps)
    return {id(leaf): leaf for leaf in leaves if leaf is not None}
