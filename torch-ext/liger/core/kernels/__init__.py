"""Helpers that all Triton kernels share: launching, tile addressing and elementary functions.

These modules import Triton, so they are loaded at an op's first call, never with the package.
"""
