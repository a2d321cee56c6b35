"""Which row of docs/liger-kernel.md explains a failure among liger-kernel's own tests.

A rule names the tests and the error, so that any other failure of the same test still lacks a row.
"""

import re
from typing import NamedTuple

#: In place of an error, for a case that passes once our fp32 loss is rounded to the dtype that it expects.
ONLY_THE_DTYPE = "only the dtype of the loss differs"


class Rule(NamedTuple):
    case: str  # is searched for in `test_<file>.py::test_<name>[parameters]`
    error: str


_WORDING = "Regex pattern did not match"

#: The first cell of a row -> its failures.
ROWS = {
    "losses": (
        Rule(r"test_(cross_entropy|jsd)\.py", ONLY_THE_DTYPE),
        Rule(r"test_bf16_loss_dtype_float32_matches_fp32_reference", r"torch.float32 == torch.bfloat16"),
    ),
    "`in_place`": (
        Rule(r"test_none_reduction_backward_allocates_no_bt_x_v_temporary", r"assert \d+ < \(0.5 \* \d+\)"),
        Rule(r"test_seqlen1_packed_layout_is_not_copied", "data_ptr"),
    ),
    "a second backward, or any tensor layout": (
        Rule(
            r"test_cross_entropy.py::.*(second_backward_raises|twice_raises|retain_graph_slices)",
            "DID NOT RAISE.*RuntimeError",
        ),
    ),
    "a label out of range": (Rule(r"out_of_bounds_target_once", "Should have thrown an error"),),
    "a norm or DyT with a 16-bit input, and fp32 parameters or modulation": (
        Rule(r"test_mixed_dtype_modulation", "must preserve X dtype"),
    ),
    "gradients in bf16": (
        Rule(r"test_geglu.py::test_correctness\[dtype1-", "assert False is True"),
        Rule(r"test_modulated_rms_norm.py::test_correctness\[.*-dtype1-", r"mismatched elements: \d\s"),
    ),
    "a loss near 0": (
        Rule(r"test_fused_linear_kl_div.py::test_dominant_", r"Absolute difference: [\d.]+e-0[78] "),
    ),
    "the memory of a head": (Rule(r"test_peak_memory_does_not_scale", r"peak [1-5]\d\d\.\d MiB >="),),
    "errors": (
        Rule(r"test_dpo_loss.py::test_(invalid_loss_type|label_smoothing_validation)", _WORDING),
        Rule(r"test_fused_ce_tvd.py::test_shape_validation", _WORDING),
        Rule(r"sequence_level_rejects_unsupported", "importance_sampling_level is 'sequence', expected"),
    ),
    "what liger-kernel refuses or warns of": (
        Rule(r"test_fused_linear_kl_div.py::test_invalid_reduction", "DID NOT RAISE.*ValueError"),
        Rule(r"test_mhc_coeffs_disallow_fp32", "DID NOT RAISE.*AssertionError"),
        Rule(r"test_misaligned_intermediate_size_not_supported", r"XPASS\(strict\)"),
        Rule(r"test_ref_per_token_logps_preferred_over_ref_input", "DID NOT WARN"),
    ),
    "a patch of liger-kernel's internals": (
        Rule(r"hard_loss_computed_only_when_used", r"assert False == True"),  # it counts calls of `nll_loss`
    ),
    "`luspo`": (Rule(r"test_luspo_token_level_reduced_backward\w+\[.*-True\]", "Scalars are not close"),),
}


def row_of(case, error):
    for row, rules in ROWS.items():
        if any(re.search(rule.case, case) and re.search(rule.error, error) for rule in rules):
            return row
    return None
