"""Finds out what a model's modules, rotary functions and layers compute, by running them on small inputs.

Class names say too little: one name hides different mathematics in different model families. So a module is
*probed*: a copy of it runs while every operation is checked, and its results are compared with ours. The
outcome is a *recipe*, the arguments with which our op gives the same values, dtypes and gradients; or else a
string that says why the module is left alone. `liger.report` prints those strings.

The machinery:

- `op_monitor.py` intercepts each PyTorch operation of a `forward`;
- `sandbox.py` makes the copies, and runs them away from the real forward pass;
- `probe.py` runs the trials for one op, and compares the numbers;
- `guards.py` collects everything that a `forward` depends on, with the help of `bytecode.py`;
- `verdict.py` caches an outcome for as long as its guard holds.

A recogniser for a single op, such as `norm.py` or `glu.py`, offers `apply` these functions:

- `is_candidate(module)`, a cheap test by names and structure;
- `recognise(module, guard)`, which probes, and `recipe_of(module)`, which caches that;
- `op_of(module, recipe)`, the op's name in the report, which is also its switch in `apply`;
- `forward(module, ...)`, the replacement. It checks the recipe in each call, and falls back to the class's
  own `forward`.

Whole layers are traced into plans: `layer_plans.py` drives `tracing.py`, which builds on `dataflow.py`.
`signature.py` gives the key that a plan is cached under, and `quick_guard.py` the check in each call.
"""
