"""Our own GEMMs, which run where they save a pass over memory or a host sync. The rest is cuBLAS's.

The building blocks:

    main_loop.py         the one persistent, pipelined loop. Start here to write an epilogue.
    schedule.py          tile sizes, and which program computes which output tile
    loaders.py           loads of the operands' blocks, by TMA or by pointer
    epilogues.py         the plain store, and the helper that cuts an accumulator into pieces
    launch.py            the host side: TMA descriptors, alignment and the launch

The GEMMs built from them:

    dense_kernel.py      projections that share an input, with their LoRA terms
    logits_kernel.py     the LM head's logits, with cross entropy in the epilogue
    ragged_kernel.py     grouped GEMMs whose sizes are on the device, for experts and skipped tokens
    ragged_reference.py  their types, and the same in plain PyTorch
    ragged_dispatch.py   picks one of those two
"""
