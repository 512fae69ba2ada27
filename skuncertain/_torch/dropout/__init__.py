"""MC dropout's passes.

`passes` runs them, by the `plan` that was made for the net. `operators` gives each
kind of dropout its mask from `masks`. `switches` and `audit` separate dropout from the
rest of training mode. `replay` and `pruning` are the fast paths.
"""
