"""Finds out what a model's modules and rotary functions compute, by running them.

Names say too little: one class name or layer name hides different mathematics in different
families. Each module here offers `recognise`, which returns a recipe, that is the arguments under
which our op gives the same values, dtypes and gradients, or else a string with the reason.
"""
