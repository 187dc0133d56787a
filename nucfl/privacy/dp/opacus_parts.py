"""What nucfl uses of Opacus, which is optional and slow to import."""

import logging

# Opacus calls logging.basicConfig as it loads, which would print every message twice. That call
# does nothing while the root logger has a handler.
logging.root.addHandler(_guard := logging.NullHandler())
try:
    from opacus.accountants.analysis.rdp import compute_rdp, get_privacy_spent
    from opacus.grad_sample import GradSampleHooksFastGradientClipping
    from opacus.grad_sample.functorch import ft_compute_per_sample_gradient
finally:
    logging.root.removeHandler(_guard)

__all__ = [
    "GradSampleHooksFastGradientClipping",
    "compute_rdp",
    "ft_compute_per_sample_gradient",
    "get_privacy_spent",
]
