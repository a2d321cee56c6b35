"""Puts the ops into models and trainers. Start at `apply.py`.

transformers, TRL, PEFT, bitsandbytes and `kernels` are optional, so none is imported before it is needed.
"""
