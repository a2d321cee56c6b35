"""Finds out what a model's modules, rotary functions and layers compute, by running them.

Names say too little: one class name or layer name hides different mathematics in different families. So
`recorder` watches every operation of a module's own `forward`, and whatever a formula does not account for
leaves the module alone. `probe` then confirms the numbers. The result is a recipe, that is the arguments
under which our op gives the same values, dtypes and gradients, or else a string with the reason. `verdict`
keeps it for as long as `guards` finds nothing changed.
"""
